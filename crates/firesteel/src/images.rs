//! What the image commands share: the store, and the display of progress.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::sync::Mutex;

use anyhow::Result;
use firesteel_image::{Digest, Event, Hold, Progress, Store};
use firesteel_proto::ByteSize;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::target;

pub fn store() -> Result<Store> {
    target::require_here()?;
    Store::open(firesteel_host::tenant_folder(
        &firesteel_host::home()?.join("images"),
        target::tenant(),
    ))
}

/// Keeps this machine's images from being removed. A server's are not held.
pub fn hold() -> Result<Option<Hold>> {
    target::server().is_none().then(|| store()?.hold()).transpose()
}

/// Runs a job with a bar on stderr for each layer in work, or with plain lines if that is piped.
pub fn show_progress<T>(job: impl FnOnce(Progress) -> Result<T>) -> Result<T> {
    if !io::stderr().is_terminal() {
        return job(&|layer, event| {
            if let Some(line) = line(layer, event) {
                eprintln!("{line}");
            }
        });
    }
    let sized =
        ProgressStyle::with_template("{prefix}: [{wide_bar}] {bytes:>10} of {total_bytes:10}")?;
    let open_ended = ProgressStyle::with_template("{prefix}: {bytes}")?;
    let (screen, bars) = (MultiProgress::new(), Mutex::new(HashMap::new()));
    let result = job(&|layer, event| {
        let Ok(mut bars) = bars.lock() else { return };
        match event {
            Event::Started { size } => {
                let bar = match size {
                    Some(size) => {
                        ProgressBar::new(size).with_style(sized.clone().progress_chars("=> "))
                    }
                    None => ProgressBar::no_length().with_style(open_ended.clone()),
                };
                bars.insert(*layer, screen.add(bar.with_prefix(layer.short())));
            }
            Event::Advanced(bytes) => bars.get(layer).into_iter().for_each(|bar| bar.inc(bytes)),
            Event::Present | Event::Finished => {
                bars.remove(layer).iter().for_each(ProgressBar::finish_and_clear);
                screen.suspend(|| eprintln!("{}", line(layer, event).unwrap_or_default()));
            }
        }
    });
    screen.clear()?;
    result
}

fn line(layer: &Digest, event: Event) -> Option<String> {
    let state = match event {
        Event::Present => "already present".to_owned(),
        Event::Started { size: Some(size) } => format!("reading {}", ByteSize(size)),
        Event::Started { size: None } => "reading".to_owned(),
        Event::Advanced(_) => return None,
        Event::Finished => "done".to_owned(),
    };
    Some(format!("{}: {state}", layer.short()))
}
