//! A machine with eight GPUs in two fabrics, in memory.
//!
//! This test double is as strict as a real machine: device addresses are not the host's, streams
//! keep no order among each other, a send waits for its receive, and a call reaches its stream only
//! when polled. A direction between two ranks is connected at its first use, and only if both ends
//! connect the same directions at once. A destroy waits until all ranks have flushed.

#![allow(unsafe_code)]

mod gpu;
mod tensor;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};

use c10d_kernels::{Reducer, Source};
use c10d_nccl::gpu::{Arithmetic, Comm, Event, Part, Region, Step, Stream};
use parking_lot::Mutex;

pub(crate) use self::gpu::Double;
pub(crate) use self::tensor::Tensor;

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
        Arc::new(Double::new(self.0.clone()))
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
