//! Test images, and a runner for the firesteel binary. What goes wrong in the runner is a panic.
//!
//! ```ignore
//! for user in User::all() {
//!     let firesteel = Firesteel::shared(user);
//!     let image = firesteel.load(Image::BUSYBOX);
//!     assert_eq!(firesteel.run(["run", "--rm", image, "echo", "hi"]).succeeds(), "hi\n");
//! }
//! ```

mod command;
mod images;
mod kvm_host;
mod lane;
mod link;
mod registry;
mod runner;
mod stage;
mod storage;
mod user;
mod world;

pub use command::{Command, Output, Running, tool};
pub use images::Image;
pub use kvm_host::on_kvm_host;
pub use lane::PerLane;
pub use link::{Fate, Link, Passage};
pub use registry::Registry;
pub use runner::Firesteel;
pub use rustix::process::Signal;
pub use stage::{binary, kill_descendants};
pub use storage::Storage;
pub use user::User;
pub use world::World;
