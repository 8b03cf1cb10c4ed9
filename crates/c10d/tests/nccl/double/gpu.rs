//! What a rank calls, with the faults that a test can put in its way.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use c10d::{Error, Result};
use c10d_core::topology::LocalDevice;
use c10d_nccl::gpu::{Comm, Event, Gpu, Part, Region, Step, Stream, UniqueId};
use parking_lot::Mutex;

use super::{Member, State, Task};

/// One rank's view of the machine.
pub(crate) struct Double {
    state: Arc<Mutex<State>>,
    ordinal: OnceLock<usize>,
    /// The name of the method that fails.
    pub(crate) broken: Mutex<&'static str>,
    /// The name of the method that does not return.
    pub(crate) stuck: Mutex<&'static str>,
}

impl fmt::Debug for Double {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Double")
    }
}

impl Double {
    pub(super) fn new(state: Arc<Mutex<State>>) -> Self {
        Self { state, ordinal: OnceLock::new(), broken: Mutex::default(), stuck: Mutex::default() }
    }

    fn enter(&self, method: &str) -> Result<parking_lot::MutexGuard<'_, State>> {
        while *self.stuck.lock() == method {
            crate::sleep_ms(5);
        }
        if *self.broken.lock() == method {
            return Err(Error::io(
                format!("the double's {method} failed"),
                io::Error::other("as it was told to"),
            ));
        }
        Ok(self.state.lock())
    }

    pub(super) fn when_idle<T>(
        &self,
        method: &str,
        stream: Stream,
        action: impl FnOnce(&mut State) -> T,
    ) -> Result<T> {
        loop {
            let mut state = self.enter(method)?;
            if state.queue(stream).is_empty() {
                return Ok(action(&mut state));
            }
            drop(state);
            crate::sleep_ms(1);
        }
    }

    /// From now on each device of the machine runs one of NCCL's kernels at a time, which is all that
    /// NCCL can count on.
    pub(crate) fn crowd(&self) {
        self.state.lock().residents.get_or_insert_default();
    }

    pub(crate) fn live_communicators(&self) -> usize {
        self.state.lock().members.values().filter(|member| member.ordinal == self.ordinal()).count()
    }

    pub(crate) fn ordinal(&self) -> usize {
        *self.ordinal.get().unwrap()
    }

    /// Queues a kernel that fills a region.
    pub(crate) fn write(&self, region: Region, bytes: &[u8], stream: Stream) {
        self.state.lock().push(stream, Task::Write(region, bytes.into()));
    }

    /// What a region holds now, whatever is queued.
    pub(crate) fn peek(&self, region: Region) -> Vec<u8> {
        self.state.lock().bytes(region).to_vec()
    }

    /// Queues a kernel that runs until the returned closure is called.
    pub(crate) fn occupy(&self, stream: Stream) -> impl FnOnce() + use<'_> {
        let mut state = self.state.lock();
        let end = Event(state.handle());
        state.push(stream, Task::Await(end));
        move || self.state.lock().push(Stream(1), Task::Signal(end))
    }
}

impl Gpu for Double {
    fn devices(&self) -> Result<Vec<LocalDevice>> {
        Ok((0..8)
            .map(|ordinal| LocalDevice {
                ordinal,
                name: "double".into(),
                fabric_uuid: Some(format!("abc/{}", ordinal / 4)),
            })
            .collect())
    }

    fn uuid(&self, ordinal: usize) -> Option<u128> {
        Some(ordinal as u128)
    }

    fn caveat(&self) -> Option<String> {
        None
    }

    fn unique_id(&self) -> Result<UniqueId> {
        Ok([self.enter("unique_id")?.new_id(0); 128])
    }

    fn select(&self, ordinal: usize) -> Result<()> {
        // A job that grows selects its device again.
        assert_eq!(*self.ordinal.get_or_init(|| ordinal), ordinal);
        Ok(())
    }

    fn context(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn adopt_thread(&self) -> Result<()> {
        self.enter("adopt_thread").map(drop)
    }

    fn open(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Comm> {
        let mut state = self.enter("open")?;
        let id = id[127];
        let comm = Comm(state.handle());
        // A rank in another process has an id that this machine did not make.
        if let Some(opened) = state.opened.get_mut(usize::from(id) - 1) {
            *opened += 1;
        }
        let ordinal = self.ordinal();
        state.members.insert(comm, Member { id, rank, size, ordinal, ..Member::default() });
        state.tally.opened += 1;
        Ok(comm)
    }

    unsafe fn split(&self, comm: Comm, part: Option<Part>, child: &AtomicUsize) -> Result<()> {
        let mut state = self.enter("split")?;
        let member = state.members.get_mut(&comm).unwrap();
        assert_eq!(member.served, member.issued, "a split needs an idle communicator");
        member.splitting = Some((part, std::ptr::from_ref(child).expose_provenance()));
        let (id, size) = (member.id, member.size);
        state.finish_split(id, size);
        Ok(())
    }

    unsafe fn is_ready(&self, comm: Comm) -> Result<bool> {
        let mut state = self.enter("is_ready")?;
        let member = state.members.get_mut(&comm).expect("the communicator is live");
        let id = usize::from(member.id);
        let size = member.size;
        if member.splitting.is_some() || !member.connecting.is_empty() {
            return Ok(false);
        }
        let Some((steps, stream)) = member.submitted.take() else {
            return Ok(c10d_testkit::is_rank() || state.opened[id - 1] == size);
        };
        member.issued += 1;
        let task = Task::Call { comm, number: member.issued - 1, steps, has_sent_inputs: false };
        state.push(stream, task);
        Ok(false)
    }

    unsafe fn submit(&self, comm: Comm, steps: &[Step], stream: Stream) -> Result<()> {
        assert_ne!(stream, Stream::PER_THREAD, "NCCL launches from a thread of its own");
        let mut state = self.enter("submit")?;
        state.tally.steps += steps.len();
        let member = state.members.get_mut(&comm).unwrap();
        assert!(member.submitted.replace((steps.into(), stream)).is_none());
        let directions = steps.iter().filter_map(|step| match *step {
            Step::Send { peer, .. } => Some((member.rank, peer)),
            Step::Recv { peer, .. } => Some((peer, member.rank)),
            _ => None,
        });
        member.connecting =
            &directions.filter(|(from, to)| from != to).collect() - &member.connected;
        let id = member.id;
        state.connect(id);
        Ok(())
    }

    unsafe fn finalize(&self, comm: Comm) -> Result<()> {
        let mut state = self.enter("finalize")?;
        let member = state.members.get_mut(&comm).unwrap();
        assert_eq!(member.served, member.issued);
        member.is_flushed = true;
        Ok(())
    }

    unsafe fn destroy(&self, comm: Comm) -> Result<()> {
        let mut state = self.enter("destroy")?;
        let id = state.members[&comm].id;
        while !state.ranks_of(id).all(|member| member.is_flushed) {
            parking_lot::MutexGuard::unlocked(&mut state, || crate::sleep_ms(1));
        }
        state.tally.destroyed += 1;
        assert!(state.members.remove(&comm).is_some());
        Ok(())
    }

    unsafe fn abort(&self, comm: Comm) -> Result<()> {
        let mut state = self.enter("abort")?;
        state.tally.aborted += 1;
        assert!(state.members.remove(&comm).is_some());
        state.residents.iter_mut().for_each(|all| all.retain(|_, resident| *resident != comm));
        state.run();
        Ok(())
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut state = self.enter("create_stream")?;
        let stream = Stream(state.handle());
        state.own_streams.insert(stream);
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        assert!(self.enter("destroy_stream")?.own_streams.remove(&stream));
        Ok(())
    }

    unsafe fn is_capturing(&self, _: Stream) -> Result<bool> {
        Ok(false)
    }

    unsafe fn record(&self, stream: Stream) -> Result<Event> {
        let mut state = self.enter("record")?;
        let event = Event(state.handle());
        state.events.insert(event);
        state.push(stream, Task::Signal(event));
        Ok(event)
    }

    unsafe fn has_happened(&self, event: Event) -> Result<bool> {
        self.enter("has_happened").map(|state| state.happened.contains(&event))
    }

    unsafe fn make_wait(&self, stream: Stream, event: Event) -> Result<()> {
        self.enter("make_wait")?.push(stream, Task::Await(event));
        Ok(())
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        assert!(self.enter("destroy_event")?.events.remove(&event));
        Ok(())
    }

    unsafe fn allocate(&self, len: usize, _: Stream) -> Result<Region> {
        let mut state = self.enter("allocate")?;
        let address = state.handle() << 32;
        state.memory.insert(address, vec![0xAB; len]);
        Ok(Region { address, len })
    }

    unsafe fn free(&self, region: Region, stream: Stream) -> Result<()> {
        self.enter("free")?.push(stream, Task::Free(region));
        Ok(())
    }

    unsafe fn upload(&self, from: &[u8], to: Region, stream: Stream) -> Result<()> {
        self.when_idle("upload", stream, |state| state.bytes(to).copy_from_slice(from))
    }

    unsafe fn download(&self, from: Region, to: &mut [u8], stream: Stream) -> Result<()> {
        self.when_idle("download", stream, |state| to.copy_from_slice(state.bytes(from)))
    }
}
