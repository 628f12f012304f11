//! The virtual machine monitor: one process that runs one machine for its keeper.

mod appetite;
mod arch;
mod bus;
mod console;
mod keeper;
mod machine;
mod mapping;
mod pagemap;
mod policy;
mod processor;
mod ram;
mod saved;
mod threads;
mod unplugged;
pub mod userfaultfd;
mod vcpu;

pub use arch::{KERNEL_PARAMETERS, slot_name};
pub use keeper::serve;
pub use policy::main_thread;
pub use processor::Processor;
