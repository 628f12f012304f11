//! From a Dockerfile's text to a checked plan, as BuildKit reads it. It needs no VM and no network.

mod copy;
mod expand;
mod file;
mod lines;
mod mode;
mod pattern;
mod plan;
mod planner;
mod run;
mod settings;
#[cfg(test)]
mod tests;
mod words;

pub use file::{Dockerfile, LONGEST};
pub use mode::Mode;
pub use plan::*;
pub use planner::{Outside, Request};

/// A path from the root, with `.` and `..` resolved as text.
fn absolute(folder: &str, path: &str) -> String {
    let mut names = Vec::new();
    for name in (if path.starts_with('/') { "" } else { folder }).split('/').chain(path.split('/'))
    {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}
