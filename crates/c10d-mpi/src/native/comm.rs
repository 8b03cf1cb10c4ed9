//! Communicators, and their blocking calls on bytes.
//!
//! Every rank of the communicator must be about to make the same call, with lengths that fit
//! together; the meeting before it sees to that. Lengths are checked against the buffers here.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use c10d_core::{Error, Result};
use c10d_kernels::Reducer;
use mpi::ffi;
use mpi::topology::Communicator;

use super::{Library, Shared, call, has_ended, operator, tags};

/// The most bytes in one call, since MPI counts in an `int`.
pub(crate) const MAX_BYTES: usize = 1 << 30;

#[derive(Debug)]
pub(crate) struct Comm {
    pub(crate) library: Arc<Library>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    handle: Shared<ffi::MPI_Comm>,
    is_ours: bool,
}

fn int(len: usize) -> c_int {
    assert!(len <= MAX_BYTES);
    len as c_int
}

pub(super) fn byte() -> ffi::MPI_Datatype {
    // SAFETY: `RSMPI_UINT8_T` is a constant that nothing writes.
    unsafe { ffi::RSMPI_UINT8_T }
}

/// A message of [`Comm::exchange`] is a peer with a buffer.
type Messages<B> = Vec<(usize, B)>;

impl Comm {
    fn new(library: Arc<Library>, handle: ffi::MPI_Comm, is_ours: bool) -> Result<Self> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the handle is a live communicator, and the pointers are valid for the writes.
        unsafe {
            if is_ours {
                call!(MPI_Comm_set_errhandler(handle, ffi::RSMPI_ERRORS_RETURN))?;
            }
            call!(MPI_Comm_rank(handle, &mut rank))?;
            call!(MPI_Comm_size(handle, &mut size))?;
        }
        Ok(Self {
            library,
            rank: rank as usize,
            size: size as usize,
            handle: Shared(handle),
            is_ours,
        })
    }

    /// Lends `user` the application's communicator, or with `None` the world's.
    pub(crate) fn borrow<T>(
        library: Arc<Library>,
        theirs: Option<&dyn Communicator>,
        user: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let mut is_inter = 0;
        // SAFETY: a `Communicator` has a live handle, and the pointer is valid for the write.
        let handle = unsafe {
            let handle = theirs.map_or(ffi::RSMPI_COMM_WORLD, |theirs| theirs.as_raw());
            call!(MPI_Comm_test_inter(handle, &mut is_inter))?;
            handle
        };
        if is_inter != 0 {
            return Err(Error::invalid_argument(
                "init: an intercommunicator is not a group; merge it first",
            ));
        }
        user(&Self::new(library, handle, false)?)
    }

    pub(super) fn raw(&self) -> ffi::MPI_Comm {
        self.handle.0
    }

    /// Starts a barrier, and returns the test for its end. One that is given up stays with MPI.
    pub(crate) fn start_barrier(&self) -> Result<impl FnMut() -> Result<bool> + use<>> {
        // SAFETY: the request is MPI's to write, and has no buffer that could dangle.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Ibarrier(self.raw(), &mut request))?;
            Ok(move || has_ended(&mut request))
        }
    }

    pub(crate) fn duplicate(&self) -> Result<Self> {
        let mut copy = self.raw();
        // SAFETY: the pointer is valid for the write.
        unsafe { call!(MPI_Comm_dup(self.raw(), &mut copy)) }?;
        Self::new(self.library.clone(), copy, true)
    }

    /// A communicator of `members`, who alone call this. Concurrent calls need different `id`s.
    pub(crate) fn subset(&self, members: &[usize], id: u64) -> Result<Self> {
        let tag = tags::derived(id);
        let members: Vec<_> = members.iter().map(|&rank| int(rank)).collect();
        // SAFETY: `members` has the length passed, and the other pointers are valid for the writes.
        let handle = unsafe {
            let mut all = ffi::RSMPI_GROUP_NULL;
            let mut chosen = ffi::RSMPI_GROUP_NULL;
            let mut handle = self.raw();
            call!(MPI_Comm_group(self.raw(), &mut all))?;
            call!(MPI_Group_incl(all, int(members.len()), members.as_ptr(), &mut chosen))?;
            let made = call!(MPI_Comm_create_group(self.raw(), chosen, tag, &mut handle));
            call!(MPI_Group_free(&mut all))?;
            call!(MPI_Group_free(&mut chosen))?;
            made?;
            handle
        };
        Self::new(self.library.clone(), handle, true)
    }

    /// Frees the communicator. Dropping does not, since MPI may forbid calls from that thread.
    pub(crate) fn free(mut self) {
        if self.is_ours {
            // SAFETY: the handle is ours, and is not used again.
            let _ = unsafe { call!(MPI_Comm_free(&mut self.handle.0)) };
        }
    }

    /// Counts and offsets of one block for each rank, in a buffer of `len`.
    fn layout(&self, blocks: &[Range<usize>], len: usize) -> (Vec<c_int>, Vec<c_int>) {
        assert!(blocks.len() == self.size && blocks.iter().all(|block| block.end <= len));
        blocks.iter().map(|block| (int(block.len()), int(block.start))).unzip()
    }

    pub(crate) fn broadcast(&self, buffer: &mut [u8], root: usize) -> Result<()> {
        // SAFETY: the count is the buffer's length, and MPI is done with the buffer on return.
        unsafe {
            call!(MPI_Bcast(
                buffer.as_mut_ptr().cast(),
                int(buffer.len()),
                byte(),
                int(root),
                self.raw()
            ))
        }
    }

    pub(crate) fn all_reduce(&self, buffer: &mut [u8], reducer: Reducer) -> Result<()> {
        let (dtype, op) = operator::handles(reducer)?;
        let count = int(buffer.len() / reducer.dtype().size());
        // SAFETY: the buffer holds `count` elements, and MPI is done with it on return.
        unsafe {
            call!(MPI_Allreduce(
                self.library.in_place(),
                ptr_or_null(buffer),
                count,
                dtype,
                op,
                self.raw()
            ))
        }
    }

    /// The root's side of a reduction.
    pub(crate) fn reduce_as_root(
        &self,
        input: &[u8],
        output: &mut [u8],
        reducer: Reducer,
    ) -> Result<()> {
        assert_eq!(input.len(), output.len());
        self.reduce(input, output, reducer, self.rank)
    }

    /// A reduction on a rank that is not its `root`.
    pub(crate) fn reduce_to(&self, input: &[u8], reducer: Reducer, root: usize) -> Result<()> {
        assert_ne!(root, self.rank);
        self.reduce(input, &mut [], reducer, root)
    }

    fn reduce(&self, input: &[u8], output: &mut [u8], reducer: Reducer, root: usize) -> Result<()> {
        let (dtype, op) = operator::handles(reducer)?;
        let count = int(input.len() / reducer.dtype().size());
        // SAFETY: `input` holds `count` elements. Only the root's `output` is written, and
        // `reduce_as_root` checks that it is as long. MPI is done with both on return.
        unsafe {
            call!(MPI_Reduce(
                input.as_ptr().cast(),
                ptr_or_null(output),
                count,
                dtype,
                op,
                int(root),
                self.raw()
            ))
        }
    }

    pub(crate) fn reduce_scatter(
        &self,
        input: &[u8],
        output: &mut [u8],
        blocks: &[Range<usize>],
        reducer: Reducer,
    ) -> Result<()> {
        assert_eq!(output.len(), blocks[self.rank].len());
        let (dtype, op) = operator::handles(reducer)?;
        let (mut counts, _) = self.layout(blocks, input.len());
        for count in &mut counts {
            *count /= reducer.dtype().size() as c_int;
        }
        // SAFETY: `layout` checked that there is a block for each rank, within `input`, and
        // `output` has the length of this rank's block. MPI is done with the buffers on return.
        unsafe {
            call!(MPI_Reduce_scatter(
                input.as_ptr().cast(),
                ptr_or_null(output),
                counts.as_ptr(),
                dtype,
                op,
                self.raw()
            ))
        }
    }

    pub(crate) fn all_gather_in_place(
        &self,
        buffer: &mut [u8],
        blocks: &[Range<usize>],
    ) -> Result<()> {
        let (counts, offsets) = self.layout(blocks, buffer.len());
        let in_place = self.library.in_place();
        // SAFETY: `layout` checked that there is a block for each rank, within the buffer. MPI is
        // done with the buffer and the lists on return.
        unsafe {
            if counts.iter().all(|&count| count == counts[0]) {
                call!(MPI_Allgather(
                    in_place,
                    0,
                    byte(),
                    ptr_or_null(buffer),
                    counts[0],
                    byte(),
                    self.raw()
                ))
            } else {
                call!(MPI_Allgatherv(
                    in_place,
                    0,
                    byte(),
                    ptr_or_null(buffer),
                    counts.as_ptr(),
                    offsets.as_ptr(),
                    byte(),
                    self.raw()
                ))
            }
        }
    }

    /// An all-to-all of equal blocks.
    pub(crate) fn all_to_all(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        assert_eq!(input.len(), output.len());
        let count = int(input.len() / self.size);
        // SAFETY: both buffers hold `count` bytes a rank, and MPI is done with them on return.
        unsafe {
            call!(MPI_Alltoall(
                input.as_ptr().cast(),
                count,
                byte(),
                ptr_or_null(output),
                count,
                byte(),
                self.raw()
            ))
        }
    }

    /// Gathers equal blocks. Only the root's `whole` is used.
    pub(crate) fn gather(&self, block: &[u8], whole: &mut [u8], root: usize) -> Result<()> {
        assert!(root != self.rank || whole.len() == block.len() * self.size);
        let count = int(block.len());
        // SAFETY: `block` holds `count` bytes, and the root's `whole` that many for each rank. MPI
        // is done with both on return.
        unsafe {
            call!(MPI_Gather(
                block.as_ptr().cast(),
                count,
                byte(),
                ptr_or_null(whole),
                count,
                byte(),
                int(root),
                self.raw()
            ))
        }
    }

    /// Scatters equal blocks. Only the root's `whole` is used.
    pub(crate) fn scatter(&self, whole: &[u8], block: &mut [u8], root: usize) -> Result<()> {
        assert!(root != self.rank || whole.len() == block.len() * self.size);
        let count = int(block.len());
        let whole = if root == self.rank { whole.as_ptr() } else { ptr::null() };
        // SAFETY: `block` holds `count` bytes, and the root's `whole` that many for each rank. MPI
        // is done with both on return.
        unsafe {
            call!(MPI_Scatter(
                whole.cast(),
                count,
                byte(),
                ptr_or_null(block),
                count,
                byte(),
                int(root),
                self.raw()
            ))
        }
    }

    /// Sends and receives buffers of any length, all at once.
    pub(crate) fn exchange(
        &self,
        sends: Messages<&[u8]>,
        receives: Messages<&mut [u8]>,
    ) -> Result<()> {
        let mut requests = Vec::new();
        // SAFETY: each count is its chunk's length. No request outlives this call: if MPI fails
        // with some in flight, the process ends.
        let outcome = (|| unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            for (peer, buffer) in receives {
                for chunk in buffer.chunks_mut(MAX_BYTES) {
                    call!(MPI_Irecv(
                        ptr_or_null(chunk),
                        int(chunk.len()),
                        byte(),
                        int(peer),
                        0,
                        self.raw(),
                        &mut request
                    ))?;
                    requests.push(request);
                }
            }
            for (peer, buffer) in sends {
                for chunk in buffer.chunks(MAX_BYTES) {
                    call!(MPI_Isend(
                        chunk.as_ptr().cast(),
                        int(chunk.len()),
                        byte(),
                        int(peer),
                        0,
                        self.raw(),
                        &mut request
                    ))?;
                    requests.push(request);
                }
            }
            call!(MPI_Waitall(
                int(requests.len()),
                requests.as_mut_ptr(),
                ffi::RSMPI_STATUSES_IGNORE
            ))
        })();
        match outcome {
            Err(error) if !requests.is_empty() => crate::stall::end_job(&error),
            outcome => outcome,
        }
    }
}

/// An empty slice's pointer is 1, which Open MPI would take for `MPI_IN_PLACE`.
fn ptr_or_null(buffer: &mut [u8]) -> *mut std::ffi::c_void {
    if buffer.is_empty() { ptr::null_mut() } else { buffer.as_mut_ptr().cast() }
}
