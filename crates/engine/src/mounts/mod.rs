//! What a VM has mounted over its image.

mod attached;
mod copies;
pub mod shelf;
mod spec;
pub mod volume;
pub mod writer;

pub use self::attached::Attached;
pub use self::copies::{HostPaths, MountChanges, copy_path};
pub use self::spec::{CodeDisk, DiskChange, Drive, InlineFile, MountSpec, Share, VolumeMount};
