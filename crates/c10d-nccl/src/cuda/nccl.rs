//! NCCL's functions, loaded at run time.
//!
//! cudarc's own bindings will not do: they never try `libnccl.so.2`, they panic on a missing symbol,
//! and beside candle they would link NCCL into every build.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::{io, ptr};

use c10d_core::{Error, ReduceOp, Result};
use c10d_kernels::DType;
use libloading::Library;

use crate::gpu::{Arithmetic, Comm, Part, Step, Stream, UniqueId};

/// Version 2.23 in the encoding of `ncclGetVersion`. It is also the oldest that PyTorch accepts.
const OLDEST: c_int = 22_300;
/// Version 2.27. A non-blocking communicator can hang in 2.25 when it is aborted, and in 2.26 at any
/// time (PyTorch's issues 149153 and 153960).
const ADVISED: c_int = 22_700;
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
const REMEDY: &str = "install NCCL 2.23 or later, and best 2.27 or later, as by `pip install nvidia-nccl-cu12`, and set C10D_NCCL_LIBRARY to its libnccl.so.2";

const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
const BYTES: c_int = 1;
const NO_COLOR: c_int = -1;

type Status = c_int;
/// A device pointer, a communicator or a stream.
type Handle = usize;

#[repr(C)]
struct Id(UniqueId);

/// `ncclConfig_t` as of 2.17. Later versions only add fields, and take defaults for those.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    tuning: [c_int; 3],
    net_name: *const c_char,
}

impl Config {
    fn new(is_blocking: bool) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21_700,
            blocking: is_blocking.into(),
            tuning: [c_int::MIN; 3],
            net_name: ptr::null(),
        }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[derive(Debug)]
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            /// Fails with the name of a symbol that is missing.
            unsafe fn find(library: &Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the caller vouches that the library is NCCL, whose header has these
                    // signatures.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?,)*
                })
            }
        }
    };
}

functions! {
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetLastError(Handle) -> *const c_char;
    ncclGetUniqueId(*mut Id) -> Status;
    ncclCommInitRankConfig(*mut Handle, c_int, Id, c_int, *mut Config) -> Status;
    ncclCommSplit(Handle, c_int, c_int, *mut Handle, *mut Config) -> Status;
    ncclCommGetAsyncError(Handle, *mut Status) -> Status;
    ncclCommCount(Handle, *mut c_int) -> Status;
    ncclCommFinalize(Handle) -> Status;
    ncclCommDestroy(Handle) -> Status;
    ncclCommAbort(Handle) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
    ncclBroadcast(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> Status;
    ncclAllReduce(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> Status;
    ncclReduce(Handle, Handle, usize, c_int, c_int, c_int, Handle, Handle) -> Status;
    ncclAllGather(Handle, Handle, usize, c_int, Handle, Handle) -> Status;
    ncclReduceScatter(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> Status;
    ncclSend(Handle, usize, c_int, c_int, Handle, Handle) -> Status;
    ncclRecv(Handle, usize, c_int, c_int, Handle, Handle) -> Status;
}

#[derive(Debug)]
pub(crate) struct Nccl {
    pub(crate) description: String,
    version: c_int,
    functions: Functions,
}

/// The count, the `ncclDataType_t` and the `ncclRedOp_t` for `len` bytes.
fn encode(Arithmetic { dtype, op }: Arithmetic, len: usize) -> (usize, c_int, c_int) {
    use DType::*;
    use ReduceOp::*;

    // An item's position in its list is NCCL's code for it.
    const TYPES: [DType; 10] = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16];
    const OPS: [ReduceOp; 5] = [Sum, Product, Max, Min, Avg];

    let code =
        |position: Option<usize>| position.expect("an `Arithmetic` is one of NCCL's") as c_int;
    let type_code = code(TYPES.iter().position(|&known| known == dtype));
    let op_code = code(OPS.iter().position(|&known| known == op));
    (len / dtype.size(), type_code, op_code)
}

/// The loader's own words, which `libloading` keeps in the error's source.
pub(super) fn reason(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}

impl Nccl {
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, String> {
        let names = path.map_or(NAMES.map(Path::new).into(), |path| vec![path]);
        let mut first_error = None;
        let found = names.iter().find_map(|name| {
            // SAFETY: loading runs the library's initialisers, which is what the user asked for.
            match unsafe { Library::new(name.as_os_str()) } {
                Ok(library) => Some((name.display(), library)),
                Err(error) => {
                    first_error.get_or_insert(reason(&error));
                    None
                }
            }
        });
        let (name, library) = found.ok_or_else(|| {
            format!("cannot load NCCL ({}); {REMEDY}", first_error.unwrap_or_default())
        })?;
        // NCCL starts threads of its own, so it must never be unloaded.
        let library: &Library = Box::leak(Box::new(library));

        let mut code = 0;
        // SAFETY: a library that has this symbol is NCCL, and the pointer is valid for the write.
        let functions = unsafe {
            let version =
                library.get::<unsafe extern "C" fn(*mut c_int) -> Status>("ncclGetVersion");
            if !version.is_ok_and(|version| version(&mut code) == SUCCESS) {
                return Err(format!("{name} is not NCCL; {REMEDY}"));
            }
            Functions::find(library)
        };
        // Before 2.9 the major version stood one digit lower.
        let major = if code < 10_000 { 1000 } else { 10_000 };
        let version = format!("NCCL {}.{}.{}", code / major, code % major / 100, code % 100);
        match functions {
            _ if code < OLDEST => Err(format!("{name} is {version}, which is too old; {REMEDY}")),
            Err(symbol) => Err(format!("{name} is {version}, but lacks {symbol}; {REMEDY}")),
            Ok(functions) => {
                Ok(Self { description: format!("{version} ({name})"), version: code, functions })
            }
        }
    }

    pub(super) fn caveat(&self) -> Option<String> {
        (self.version < ADVISED).then(|| {
            format!(
                "{} may hang in the non-blocking mode that deadlines need; use 2.27 or later",
                self.description
            )
        })
    }

    /// Whether the operation is over. `what` names the operation in an error.
    fn check(&self, what: &str, status: Status) -> Result<bool> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(status == SUCCESS);
        }
        let text = |start: *const c_char| {
            // SAFETY: NCCL's strings end in a nul, and live as long as the leaked library.
            if start.is_null() { c"" } else { unsafe { CStr::from_ptr(start) } }.to_string_lossy()
        };
        // SAFETY: `ncclGetErrorString` accepts any code.
        let kind = text(unsafe { (self.functions.ncclGetErrorString)(status) });
        // SAFETY: `ncclGetLastError` accepts a null communicator.
        let detail = text(unsafe { (self.functions.ncclGetLastError)(0) });
        let reason = format!("{kind}: {}; NCCL_DEBUG=WARN tells more", detail.trim());
        Err(Error::io(format!("{} failed {what}", self.description), io::Error::other(reason)))
    }

    pub(super) fn unique_id(&self) -> Result<UniqueId> {
        let mut id = Id([0; _]);
        // SAFETY: the pointer is valid for the write.
        self.check("to make an id", unsafe { (self.functions.ncclGetUniqueId)(&mut id) })?;
        Ok(id.0)
    }

    pub(super) fn open(
        &self,
        id: &UniqueId,
        rank: usize,
        size: usize,
        is_blocking: bool,
    ) -> Result<Comm> {
        let mut comm = 0;
        // SAFETY: NCCL copies the configuration and writes the handle before it returns.
        let status = unsafe {
            (self.functions.ncclCommInitRankConfig)(
                &mut comm,
                size as c_int,
                Id(*id),
                rank as c_int,
                &mut Config::new(is_blocking),
            )
        };
        if let Err(error) = self.check("to form a communicator", status) {
            if comm != 0 {
                // SAFETY: NCCL has just made the communicator, and no other thread knows of it.
                let _ = unsafe { self.abort(Comm(comm)) };
            }
            return Err(error);
        }
        Ok(Comm(comm))
    }

    pub(super) unsafe fn split(
        &self,
        Comm(comm): Comm,
        part: Option<Part>,
        child: &AtomicUsize,
    ) -> Result<()> {
        let (color, key) =
            part.map_or((NO_COLOR, 0), |part| (part.color as c_int, part.rank as c_int));
        // SAFETY: the caller vouches for the handle, and keeps `child` in place for NCCL's thread,
        // which writes it atomically. NCCL copies the configuration before it returns.
        let status = unsafe {
            (self.functions.ncclCommSplit)(
                comm,
                color,
                key,
                child.as_ptr(),
                &mut Config::new(false),
            )
        };
        self.check("to split a communicator", status).map(drop)
    }

    pub(super) unsafe fn is_ready(&self, Comm(comm): Comm) -> Result<bool> {
        let mut state = SUCCESS;
        // SAFETY: the caller vouches for the handle, and the pointer is valid for the write.
        let status = unsafe { (self.functions.ncclCommGetAsyncError)(comm, &mut state) };
        self.check("to tell its state", status)?;
        if !self.check("in the background", state)? {
            return Ok(false);
        }
        // Versions before 2.27 keep a call's background job in the storage of the thread that made it,
        // and clear that only in the next call, whichever thread makes it. This harmless call makes
        // sure that the next call comes from the same thread.
        // SAFETY: the caller vouches for the handle, and the pointer is valid for the write.
        self.check("to end a call", unsafe { (self.functions.ncclCommCount)(comm, &mut 0) })
    }

    pub(super) unsafe fn submit(
        &self,
        Comm(comm): Comm,
        steps: &[Step],
        Stream(stream): Stream,
    ) -> Result<()> {
        let nccl = &self.functions;
        // SAFETY: the caller vouches for the handles and the regions, and counts are their lengths.
        let issue = |step: &Step| unsafe {
            match *step {
                Step::Broadcast { buffer, root } => (nccl.ncclBroadcast)(
                    buffer.address,
                    buffer.address,
                    buffer.len,
                    BYTES,
                    root as c_int,
                    comm,
                    stream,
                ),
                Step::AllReduce { input, output, arithmetic } => {
                    let (count, dtype, op) = encode(arithmetic, input.len);
                    (nccl.ncclAllReduce)(
                        input.address,
                        output.address,
                        count,
                        dtype,
                        op,
                        comm,
                        stream,
                    )
                }
                Step::Reduce { input, output, arithmetic, root } => {
                    let (count, dtype, op) = encode(arithmetic, input.len);
                    (nccl.ncclReduce)(
                        input.address,
                        output.address,
                        count,
                        dtype,
                        op,
                        root as c_int,
                        comm,
                        stream,
                    )
                }
                Step::AllGather { input, output } => (nccl.ncclAllGather)(
                    input.address,
                    output.address,
                    input.len,
                    BYTES,
                    comm,
                    stream,
                ),
                Step::ReduceScatter { input, output, arithmetic } => {
                    let (count, dtype, op) = encode(arithmetic, output.len);
                    (nccl.ncclReduceScatter)(
                        input.address,
                        output.address,
                        count,
                        dtype,
                        op,
                        comm,
                        stream,
                    )
                }
                Step::Send { buffer, peer } => {
                    (nccl.ncclSend)(buffer.address, buffer.len, BYTES, peer as c_int, comm, stream)
                }
                Step::Recv { buffer, peer } => {
                    (nccl.ncclRecv)(buffer.address, buffer.len, BYTES, peer as c_int, comm, stream)
                }
            }
        };
        // SAFETY: `ncclGroupEnd` follows `ncclGroupStart` on this thread, even if a step fails.
        unsafe {
            self.check("to start a call", (nccl.ncclGroupStart)())?;
            let issued = steps
                .iter()
                .try_for_each(|step| self.check("to take a call", issue(step)).map(drop));
            let launched = self.check("to launch a call", (nccl.ncclGroupEnd)()).map(drop);
            issued.and(launched)
        }
    }

    pub(super) unsafe fn finalize(&self, Comm(comm): Comm) -> Result<()> {
        // SAFETY: the caller vouches for the handle.
        self.check("to flush", unsafe { (self.functions.ncclCommFinalize)(comm) }).map(drop)
    }

    pub(super) unsafe fn destroy(&self, Comm(comm): Comm) -> Result<()> {
        // SAFETY: the caller vouches for the handle.
        self.check("to close", unsafe { (self.functions.ncclCommDestroy)(comm) }).map(drop)
    }

    pub(super) unsafe fn abort(&self, Comm(comm): Comm) -> Result<()> {
        // SAFETY: the caller vouches for the handle.
        self.check("to abort", unsafe { (self.functions.ncclCommAbort)(comm) }).map(drop)
    }
}
