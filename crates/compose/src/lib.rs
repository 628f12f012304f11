//! From Compose files to a checked project, as Docker Compose reads them. It needs no VM and no network.
//!
//! Each file is read into the long form of every key, with its paths made absolute. Only then are files
//! merged, and so every later step knows one form.

mod check;
mod dotenv;
mod interpolate;
mod load;
mod merge;
mod model;
mod print;
mod read;
mod schema;
mod short;
mod sources;
#[cfg(test)]
mod tests;
mod yaml;

pub use load::{Project, Remark};
pub use model::*;
pub use print::as_yaml;
pub use shell_words::split as split_words;
pub use sources::{Choice, Sources, check_project_name};

pub type Variables = std::collections::BTreeMap<String, String>;
