//! Nodes and gateways on Kubernetes.
//!
//! Kubernetes says who is there, and holds tokens and templates. The object store says who may run a VM that
//! more than one node could. All that a gateway remembers is a hint, which the node that it names checks.

pub mod gateway;
mod hints;
mod kubernetes;
pub mod node;
mod operator;
mod peers;
mod placement;
pub mod pod;
mod report;
mod templates;
mod tokens;

pub use crate::operator::{Operator, Standing};

fn time(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}
