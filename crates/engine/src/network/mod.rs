//! A VM's network: what it is to be, private networks, and the keeper's hold on all that.

mod private;
mod spec;
mod uplink;

pub use private::{Network, NetworkDetails};
pub use spec::{Cards, NetChanges, NetMode, NetSpec, OwnTap, PolicyChanges, Reach, Seat};
pub use uplink::Uplink;
