//! A keeper's last work: seeing that a VM which has stopped starts again.

use std::time::SystemTime;

use anyhow::Result;

use crate::calls::{Launch, Started, Subject, receive_answer};
use crate::changes::Changes;
use crate::keepers;
use crate::record::Status;
use crate::vm::Vm;

/// Returns early if the VM is stopped, started or removed before `due`.
pub fn when_due(Launch { place, tools, .. }: &Launch, name: &str, due: SystemTime) -> Result<()> {
    let state = place.state();
    let waiting =
        || anyhow::Ok(Vm::open(&state, name)?.filter(|vm| vm.record.restarts.due == Some(due)));
    let Some(changes) = waiting()?.map(|vm| Changes::watch(&vm.folder)).transpose()? else {
        return Ok(());
    };
    while waiting()?.is_some() {
        if let Ok(left) = due.duration_since(SystemTime::now()) {
            changes.wait(None, Some(left))?;
            continue;
        }
        let started = keepers::launch(place, Subject::Again(name.into()), tools.clone())
            .and_then(receive_answer::<Started>);
        if let Err(error) = started
            && let Some(mut vm) = waiting()?.map(|vm| vm.lock(&state)).transpose()?.flatten()
            && let Status::Stopped(ending) = &mut vm.record.status
        {
            (ending.error, vm.record.restarts.due) =
                (Some(format!("cannot start it again: {error:#}")), None);
            vm.save()?;
        }
        break;
    }
    Ok(())
}
