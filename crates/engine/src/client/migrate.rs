//! Joins the two sides of a migration, and sends the image, which is this side's.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use firesteel_image::{Digest, Store};
use firesteel_layers::CHUNK;
use firesteel_proto::ByteSize;
use firesteel_proto::agent::{Failure, FailureKind};

use super::relay::{Kind, Request};
use super::{Engine, Stdout, Way};
use crate::calls::{Call, Tools, answer, receive_answer};
use crate::export::{read_block, read_number, write_block};
use crate::migration::{Departure, Offer, Ticket};
use crate::session::Session;

/// For the target to take some bytes, or to say what has become of a VM.
const PATIENCE: Duration = Duration::from_secs(30);
const LARGEST_CONFIG: ByteSize = ByteSize::mib(16);

/// Where a VM is to go.
pub struct Destination {
    pub engine: Engine,
    /// These two are kept with the VM while it is unknown whether it has arrived.
    pub url: String,
    pub token: Option<String>,
}

impl Engine {
    /// Moves a VM in any state, and gives how much was sent of it. `luggage` goes into its record.
    /// After a failure it is here as it was, or else still has its [`Self::departure`].
    pub fn migrate(&self, vm: &str, to: &Destination, luggage: Option<String>) -> Result<ByteSize> {
        let mut offer: Offer = self.call(Call::Offer(vm.into()))?;
        offer.record.luggage = luggage;
        let (offered, url) = (offer.record.clone(), to.url.clone());
        let arrive = Call::Arrive { offer: offer.into(), tools: Tools::none() };
        let refused = || format!("{url} does not take the VM {vm}");
        let (ticket, target): (Ticket, _) = to.engine.open(arrive).with_context(refused)?;
        self.send_image(&offered.spec.image.id, &to.engine).context("cannot send its image")?;

        let (handle, token) = (offered.handle(), to.token.clone());
        let departure = Departure { url, token, ticket: ticket.clone(), runs: false };
        let ((), source) = self.open(Call::Depart { offered: offered.into(), departure })?;
        let (sent, carried) = carry(source, &target);
        match carried {
            Ok(()) => drop(to.engine.call_in_time::<()>(Call::Forget(ticket))),
            Err(error) => match self.settle(&handle, &to.engine) {
                Ok(Some(true)) => {}
                // Only a VM that has been taken, or removed, goes away.
                Err(gone) if is_missing(&gone) => {
                    ensure!(
                        to.engine.call_in_time::<bool>(Call::Settle { ticket, wake: None })?,
                        error
                    )
                }
                Ok(_) => return Err(error.context(format!("the VM {vm} stays here"))),
                Err(unknown) => return Err(anyhow!("{error:#}; {unknown:#}")),
            },
        }
        Ok(sent)
    }

    /// Where a VM was going when it became unknown whether it has arrived.
    pub fn departure(&self, vm: &str) -> Result<Option<Departure>> {
        self.call(Call::Departure(vm.into()))
    }

    /// Asks the target of such a VM, and removes it or lets it go on. Says whether it has moved.
    pub fn settle(&self, vm: &str, target: &Self) -> Result<Option<bool>> {
        let vm = self.record(vm)?.handle();
        let Some(Departure { url, ticket, runs, .. }) = self.departure(&vm)? else {
            return Ok(None);
        };
        let taken = target
            .call_in_time(Call::Settle { ticket: ticket.clone(), wake: runs.then(|| vm.clone()) });
        let name = vm.split('@').next().unwrap_or_default();
        let taken = taken.map_err(|error| {
            anyhow!(
                "it is unknown whether {url} has the VM {name}, so it stays asleep here until \
                 `firesteel migrate {name} --settle` gets an answer: {error:#}"
            )
        })?;
        self.call::<()>(Call::Conclude { vm, ticket: ticket.clone(), taken })?;
        // All that this leaves otherwise is an empty folder.
        let _ = target.call_in_time::<()>(Call::Forget(ticket));
        Ok(Some(taken))
    }

    /// Lets such a VM go on here without asking, for a target that is gone for good.
    pub fn abandon_move(&self, vm: &str) -> Result<()> {
        let ticket =
            self.departure(vm)?.with_context(|| format!("the VM {vm} is not moving"))?.ticket;
        self.call(Call::Conclude { vm: vm.into(), ticket, taken: false })
    }

    /// A call over a link that may have been cut.
    fn call_in_time<T: serde::de::DeserializeOwned>(&self, call: Call) -> Result<T> {
        let (socket, _) = self.send(Request(Kind::Call(call)))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        receive_answer(&socket)
    }

    /// The target asks for each layer that it lacks, by its place, and then for none.
    fn send_image(&self, id: &Digest, target: &Self) -> Result<()> {
        let Way::Here(host) = &self.way else { anyhow::bail!("a server moves its VMs itself") };
        let (config, layers) = Store::open(host.tenancy().images())?.open_image(id)?;
        let (socket, _) = target.send(Request(Kind::Image(*id)))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let mut output = BufWriter::with_capacity(CHUNK as usize, &socket);
        let mut sent = write_block(&mut output, &config);
        loop {
            // If the other side has hung up, its answer says why.
            if sent.and_then(|()| Ok(output.flush()?)).is_err() {
                let _ = socket.shutdown(Shutdown::Write);
                socket.set_read_timeout(Some(PATIENCE))?;
            }
            let Some(index) = receive_answer::<Option<usize>>(&socket)? else { return Ok(()) };
            let layer = layers.get(index).context("the target spoke out of turn")?;
            output.write_all(&layer.tar_size().to_le_bytes())?;
            sent = layer.replay(&mut output);
        }
    }
}

pub fn is_missing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|it| it.kind == FailureKind::Missing)
}

/// The other end of [`Engine::send_image`].
pub(super) fn receive_image(store: Store, id: Digest) -> Result<UnixStream> {
    let (near, far) = UnixStream::pair()?;
    thread::Builder::new().spawn(move || {
        let receive = || {
            let config = read_block(&mut &far, "configuration", LARGEST_CONFIG)?;
            if store.find(&id.to_string())?.is_none() {
                store.complete_image(&id, config, |index| {
                    answer(&far, Ok(Some(index)));
                    let length = read_number(&mut &far)?;
                    Ok(BufReader::with_capacity(CHUNK as usize, (&far).take(length)))
                })?;
            }
            Ok(None::<usize>)
        };
        answer(&far, receive());
    })?;
    Ok(near)
}

/// The source's words come as a process's output would, so that its own failure can follow them.
fn carry(source: UnixStream, mut target: &UnixStream) -> (ByteSize, Result<()>) {
    let mut sent = 0;
    let carried = thread::scope(|scope| {
        let back = source.try_clone()?;
        target.set_write_timeout(Some(PATIENCE))?;
        scope.spawn(move || {
            let _ = io::copy(&mut { target }, &mut &back);
            let _ = back.shutdown(Shutdown::Write);
        });
        let carried = Stdout::new(Session::new(source)).pour(|bytes| {
            sent += bytes.len() as u64;
            let lost =
                |error| io::Error::other(format!("the link to the target has failed: {error}"));
            target.write_all(bytes).map_err(lost)
        });
        let _ = target.shutdown(Shutdown::Both);
        carried
    });
    (ByteSize(sent), carried)
}
