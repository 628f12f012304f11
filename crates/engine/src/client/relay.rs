//! Serves an engine that is on another machine.

use std::os::unix::net::UnixStream;

use anyhow::Result;
use firesteel_proto::agent::WindowSize;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use super::Engine;
use crate::calls::{Call, Description, Original, Subject, Tools, answer, failure};

/// Its encoding is that of one version of firesteel.
#[derive(Serialize, Deserialize)]
pub struct Request(pub(super) Kind);

#[derive(Serialize, Deserialize)]
pub(super) enum Kind {
    Launch {
        subject: Subject,
        tools: Tools,
        attach: Option<WindowSize>,
    },
    Call(Call),
    /// That of a VM which is moving here.
    Image(firesteel_image::Digest),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// It tells what there is, but not what is in it.
    List,
    Vms,
    /// Volumes, networks, caches, the object store, and VMs from other hosts.
    Stores,
}

impl Request {
    pub fn access(&self) -> Access {
        let call = match &self.0 {
            Kind::Launch { .. } => return Access::Vms,
            Kind::Image(_) => return Access::Stores,
            Kind::Call(call) => call,
        };
        match call {
            Call::List
            | Call::Record(_)
            | Call::Inspect(_)
            | Call::Wait(_)
            | Call::Snapshots
            | Call::Networks
            | Call::Volumes
            | Call::Stored(_)
            | Call::FindStored(..)
            | Call::DiskUsage => Access::List,
            Call::CreateNetwork { .. }
            | Call::RemoveNetwork(_)
            | Call::CreateVolume { .. }
            | Call::RemoveVolume(_)
            | Call::GrowVolume { .. }
            | Call::CloneVolume { .. }
            | Call::ExportVolume(_)
            | Call::ImportVolume(_)
            | Call::Push { .. }
            | Call::Pull { .. }
            | Call::RemoveStored { .. }
            | Call::PruneStore(_)
            | Call::Arrive { .. }
            | Call::Settle { .. }
            | Call::Forget(_)
            | Call::ClearCache(_) => Access::Stores,
            _ => Access::Vms,
        }
    }

    /// The VM whose processes or files it uses.
    pub fn uses(&self) -> Option<&str> {
        match &self.0 {
            Kind::Call(Call::Agent { vm, .. } | Call::Attach(vm)) => Some(vm),
            _ => None,
        }
    }

    /// For the audit log. It has no value from the caller.
    pub fn name(&self) -> String {
        match &self.0 {
            Kind::Launch { .. } => "Launch".into(),
            Kind::Image(_) => "Image".into(),
            Kind::Call(call) => {
                format!("{call:?}").chars().take_while(char::is_ascii_alphabetic).collect()
            }
        }
    }
}

impl Engine {
    /// Gives the socket that has the answer and all that follows, even if that is a refusal.
    pub fn relay(&self, request: Result<Request>) -> Result<UnixStream> {
        let send = |mut request: Request| {
            self.supply(&mut request)?;
            let speaks_first = matches!(request.0, Kind::Image(_));
            let (socket, ticket) = self.send(request)?;
            if ticket.is_some() && !speaks_first {
                rustix::io::retry_on_intr(|| {
                    poll(&mut [PollFd::new(&socket, PollFlags::IN)], None)
                })?;
            }
            Ok(socket)
        };
        request.and_then(send).or_else(|error| {
            let ((near, far), whole) = (UnixStream::pair()?, failure(&error));
            // It must fit in the socket, which nobody is reading yet.
            answer::<()>(
                &far,
                Err(whole.kind.saying(format_args!("{:.4000}", whole.message)).into()),
            );
            Ok(near)
        })
    }

    /// Does what the other engine has left to this machine. No tools of the caller's are used.
    fn supply(&self, request: &mut Request) -> Result<()> {
        match &mut request.0 {
            Kind::Launch { subject: Subject::New(spec), tools, .. } => {
                *tools = self.admit(spec).and_then(|()| self.tools(spec))?
            }
            Kind::Launch { subject: Subject::Existing { vm, cold }, tools, .. } => {
                *tools = self.tools_for(Original::Vm(vm.clone()), *cold)?
            }
            Kind::Call(Call::Arrive { offer, tools }) => {
                let spec = offer.record.spec.clone();
                *tools = self
                    .tools_to_start(&Description { spec, has_memory: true, running: None }, false)?
            }
            Kind::Call(Call::Recall { tools, .. }) => *tools = self.tools_with(None)?,
            Kind::Call(Call::Create(spec)) => self.admit(spec)?,
            Kind::Call(Call::Agent { vm, visit: Some(tools) }) => {
                *tools = self.tools_for(Original::Vm(vm.clone()), false)?
            }
            Kind::Call(Call::Fork { original, options, tools, .. }) => {
                self.grant_new(&options.mounts)?;
                *tools = self.tools_for(original.clone(), options.cold)?;
            }
            Kind::Call(Call::ForkGroup { group, copies, tools }) => {
                copies.iter().flatten().try_for_each(|options| self.grant_new(&options.mounts))?;
                let members = self.describe_group(group)?.into_iter();
                let members = members.map(|it| Description {
                    spec: it.spec,
                    has_memory: true,
                    running: None,
                });
                *tools =
                    members.map(|it| self.tools_to_start(&it, false)).collect::<Result<_>>()?;
            }
            _ => {}
        }
        Ok(())
    }
}
