//! A machine with eight GPUs in two fabrics, in memory.
//!
//! This test double is as strict as a real machine: device addresses are not the host's, streams
//! keep no order among each other, a send waits for its receive, and a call reaches its stream only
//! when polled. A direction between two ranks is connected at its first use, and only if both ends
//! connect the same directions at once. A destroy waits until all ranks have flushed.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::{fmt, io};

use c10d::{Error, Result};
use c10d_core::topology::LocalDevice;
use c10d_kernels::{Reducer, Source};
use c10d_nccl::gpu::{Arithmetic, Comm, Event, Gpu, Part, Region, Step, Stream, UniqueId};
use parking_lot::Mutex;

enum Task {
    Signal(Event),
    Await(Event),
    Free(Region),
    Write(Region, Vec<u8>),
    /// A communicator's call of this number.
    Call {
        comm: Comm,
        number: usize,
        steps: Vec<Step>,
        has_sent_inputs: bool,
    },
}

#[derive(Default)]
struct Member {
    id: u8,
    rank: usize,
    size: usize,
    ordinal: usize,
    submitted: Option<(Vec<Step>, Stream)>,
    issued: usize,
    served: usize,
    /// The directions that are connected, and those that the submitted call is waiting for.
    connected: BTreeSet<Direction>,
    connecting: BTreeSet<Direction>,
    /// The split that this rank is waiting in, and the address for its part's handle.
    splitting: Option<(Option<Part>, usize)>,
    is_flushed: bool,
}

/// A sender and a receiver.
type Direction = (usize, usize);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) steps: usize,
    pub(crate) opened: usize,
    pub(crate) split: usize,
    pub(crate) destroyed: usize,
    pub(crate) aborted: usize,
}

/// A communicator's id, the sender, the receiver, and whether it is for collectives.
type Channel = (u8, usize, usize, bool);

#[derive(Default)]
struct State {
    handles: usize,
    memory: BTreeMap<usize, Vec<u8>>,
    streams: HashMap<Stream, VecDeque<Task>>,
    own_streams: HashSet<Stream>,
    thread_streams: HashMap<ThreadId, Stream>,
    events: HashSet<Event>,
    happened: HashSet<Event>,
    members: HashMap<Comm, Member>,
    /// For each id, how many ranks have opened it.
    opened: Vec<usize>,
    channels: HashMap<Channel, VecDeque<Vec<u8>>>,
    /// If devices have room for only one of NCCL's kernels: the one that each is running.
    residents: Option<HashMap<usize, Comm>>,
    tally: Tally,
}

impl State {
    fn new_id(&mut self, opened: usize) -> u8 {
        self.opened.push(opened);
        u8::try_from(self.opened.len()).unwrap()
    }

    fn ranks_of(&mut self, id: u8) -> impl Iterator<Item = &mut Member> {
        self.members.values_mut().filter(move |member| member.id == id)
    }

    /// Connects the pairs of ranks whose two ends are waiting for the same directions.
    fn connect(&mut self, id: u8) {
        let mut ranks: Vec<_> = self.ranks_of(id).collect();
        for second in 1..ranks.len() {
            let (earlier, [b, ..]) = ranks.split_at_mut(second) else { unreachable!() };
            for a in earlier {
                let pair = BTreeSet::from([(a.rank, b.rank), (b.rank, a.rank)]);
                let wanted = &a.connecting & &pair;
                if wanted == &b.connecting & &pair {
                    for end in [&mut **a, &mut **b] {
                        end.connecting = &end.connecting - &wanted;
                        end.connected.extend(&wanted);
                    }
                }
            }
        }
    }

    /// Makes the parts of a communicator, if all its ranks have come.
    fn finish_split(&mut self, id: u8, size: usize) {
        if self.ranks_of(id).filter(|member| member.splitting.is_some()).count() < size {
            return;
        }
        let mut parts = BTreeMap::<usize, Vec<_>>::new();
        for member in self.ranks_of(id) {
            if let Some((Some(part), child)) = member.splitting.take() {
                parts.entry(part.color).or_default().push((part.rank, member.ordinal, child));
            }
        }
        for ranks in parts.into_values() {
            let (id, size) = (self.new_id(ranks.len()), ranks.len());
            for (rank, ordinal, child) in ranks {
                let comm = self.handle();
                self.members
                    .insert(Comm(comm), Member { id, rank, size, ordinal, ..Member::default() });
                self.tally.split += 1;
                // SAFETY: the caller of `split` keeps the atomic in place while its rank is waiting.
                unsafe { &*std::ptr::with_exposed_provenance::<AtomicUsize>(child) }
                    .store(comm, Ordering::Release);
            }
        }
    }

    fn handle(&mut self) -> usize {
        self.handles += 16;
        self.handles
    }

    fn bytes(&mut self, region: Region) -> &mut [u8] {
        let (start, bytes) =
            self.memory.range_mut(..=region.address).next_back().expect("the memory is allocated");
        &mut bytes[region.address - start..][..region.len]
    }

    fn queue(&mut self, mut stream: Stream) -> &mut VecDeque<Task> {
        if stream == Stream::PER_THREAD {
            let fresh = Stream(self.handle());
            stream = *self.thread_streams.entry(thread::current().id()).or_insert(fresh);
        }
        self.streams.entry(stream).or_default()
    }

    fn push(&mut self, stream: Stream, task: Task) {
        self.queue(stream).push_back(task);
        self.run();
    }

    /// Runs all streams as far as they can go.
    fn run(&mut self) {
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            let mut streams = std::mem::take(&mut self.streams);
            for queue in streams.values_mut() {
                while queue.pop_front_if(|task| self.perform(task, &mut has_moved)).is_some() {
                    has_moved = true;
                }
            }
            streams.retain(|_, queue| !queue.is_empty());
            self.streams = streams;
        }
    }

    fn perform(&mut self, task: &mut Task, has_moved: &mut bool) -> bool {
        match task {
            Task::Signal(event) => assert!(self.happened.insert(*event)),
            Task::Await(event) => return self.happened.contains(event),
            Task::Free(region) => assert!(self.memory.remove(&region.address).is_some()),
            Task::Write(region, bytes) => self.bytes(*region).copy_from_slice(bytes),
            Task::Call { comm, number, steps, has_sent_inputs } => {
                // An aborted call ends with nothing done.
                let Some(&Member { id, rank, size, ordinal, served, .. }) = self.members.get(comm)
                else {
                    return true;
                };
                let resident =
                    |residents: &mut HashMap<_, _>| *residents.entry(ordinal).or_insert(*comm);
                if served != *number
                    || self.residents.as_mut().is_some_and(|all| resident(all) != *comm)
                {
                    return false;
                }
                if !std::mem::replace(has_sent_inputs, true) {
                    for step in &*steps {
                        self.send_inputs(id, rank, size, *step);
                    }
                    *has_moved = true;
                }
                // Receives do not wait for the sends beside them.
                steps.sort_by_key(|step| matches!(step, Step::Send { .. }));
                while steps.first().is_some_and(|step| self.try_finish(id, rank, size, *step)) {
                    steps.remove(0);
                    *has_moved = true;
                }
                if steps.is_empty() {
                    self.members.get_mut(comm).unwrap().served += 1;
                    self.residents.as_mut().map(|residents| residents.remove(&ordinal));
                }
                return steps.is_empty();
            }
        }
        true
    }

    fn send_inputs(&mut self, id: u8, rank: usize, size: usize, step: Step) {
        use Step::*;

        let (input, peers, is_collective) = match step {
            Recv { .. } => return,
            Send { buffer, peer } => (buffer, peer..peer + 1, false),
            Broadcast { buffer: input, .. }
            | AllReduce { input, .. }
            | Reduce { input, .. }
            | AllGather { input, .. }
            | ReduceScatter { input, .. } => (input, 0..size, true),
        };
        let bytes = self.bytes(input).to_vec();
        assert!(!bytes.is_empty());
        for peer in peers {
            self.channels
                .entry((id, rank, peer, is_collective))
                .or_default()
                .push_back(bytes.clone());
        }
    }

    fn try_finish(&mut self, id: u8, rank: usize, size: usize, step: Step) -> bool {
        let is_empty = |channel| self.channels.get(&channel).is_none_or(VecDeque::is_empty);
        let (senders, is_collective) = match step {
            Step::Send { peer, .. } => return is_empty((id, rank, peer, false)),
            Step::Recv { peer, .. } => (peer..peer + 1, false),
            _ => (0..size, true),
        };
        let channels = senders.map(|sender| (id, sender, rank, is_collective));
        if channels.clone().any(is_empty) {
            return false;
        }
        let mut inputs: Vec<_> = channels
            .map(|channel| self.channels.get_mut(&channel).unwrap().pop_front().unwrap())
            .collect();
        let fold = |Arithmetic { dtype, op }| {
            let mut result = vec![0; inputs[0].len()];
            Reducer::new(dtype, op, size)
                .unwrap()
                .fold(&mut result, inputs.iter().map(|input| Source::Bytes(input)));
            result
        };
        let (output, result) = match step {
            Step::Reduce { root, .. } if root != rank => return true,
            Step::AllReduce { output, arithmetic, .. }
            | Step::Reduce { output, arithmetic, .. } => (output, fold(arithmetic)),
            Step::ReduceScatter { output, arithmetic, .. } => {
                (output, fold(arithmetic)[rank * output.len..][..output.len].to_vec())
            }
            Step::Broadcast { buffer, root } => (buffer, inputs.swap_remove(root)),
            Step::AllGather { output, .. }
            | Step::Recv { buffer: output, .. }
            | Step::Send { buffer: output, .. } => (output, inputs.concat()),
        };
        self.bytes(output).copy_from_slice(&result);
        true
    }
}

#[derive(Clone, Default)]
pub(crate) struct Machine(Arc<Mutex<State>>);

impl Machine {
    pub(crate) fn gpu(&self) -> Arc<Double> {
        Arc::new(Double {
            state: self.0.clone(),
            ordinal: OnceLock::new(),
            broken: Mutex::default(),
            stuck: Mutex::default(),
        })
    }

    pub(crate) fn tally(&self) -> Tally {
        self.0.lock().tally
    }

    pub(crate) fn is_empty(&self) -> bool {
        let state = self.0.lock();
        state.memory.is_empty()
            && state.events.is_empty()
            && state.own_streams.is_empty()
            && state.members.is_empty()
    }
}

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

    fn when_idle<T>(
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

/// `u32`s on a double's device, which like cudarc's slices are freed in their stream's order.
pub(crate) struct Tensor<'a> {
    gpu: &'a Double,
    region: Region,
    stream: Stream,
}

impl<'a> Tensor<'a> {
    /// The values are written by a kernel on the stream.
    pub(crate) fn new(gpu: &'a Double, stream: Stream, values: &[u32]) -> Self {
        // SAFETY: the double's `allocate` uses only safe code, and accepts any stream.
        let region = unsafe { gpu.allocate(size_of_val(values), stream) }.unwrap();
        let tensor = Self { gpu, region, stream };
        tensor.write(values);
        tensor
    }

    pub(crate) fn write(&self, values: &[u32]) {
        self.gpu.write(self.region, bytemuck::cast_slice(values), self.stream);
    }

    pub(crate) fn peek(&self) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(&self.gpu.peek(self.region))
    }

    /// The values once the stream has done its work.
    pub(crate) fn read(&self) -> Vec<u32> {
        self.gpu.when_idle("read", self.stream, |_| ()).unwrap();
        self.peek()
    }

    pub(crate) fn lend(&self) -> c10d::nccl::RawDevice<u32> {
        // SAFETY: only the double uses the address, as a key that it checks, never as a pointer.
        unsafe {
            c10d::nccl::RawDevice::new(
                self.region.address,
                self.region.len / 4,
                self.gpu.ordinal(),
                self.stream.0,
            )
        }
    }
}

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        // SAFETY: the region came from this double's `allocate`, and is freed only here.
        unsafe { self.gpu.free(self.region, self.stream) }.unwrap();
    }
}
