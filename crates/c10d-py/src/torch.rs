//! What PyTorch is asked about each call: who is watching it, and what its tensors hold.

use c10d::{Error, ReduceOp};
use c10d_kernels::DType;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::error::raise;

/// One of PyTorch's dtypes.
#[derive(PartialEq)]
pub(crate) struct Elements {
    pub(crate) size: usize,
    /// `None` for a type that can only be moved, such as `float8_e4m3fn`.
    pub(crate) reduced_as: Option<DType>,
    /// A `bool` moves as a foreign byte too, because PyTorch lets it hold any value.
    pub(crate) moved_as: DType,
}

impl Elements {
    fn new(name: &str, size: usize) -> Self {
        let reduced_as = match name {
            "float32" => Some(DType::F32),
            "bfloat16" => Some(DType::Bf16),
            "float16" => Some(DType::F16),
            "float64" => Some(DType::F64),
            "uint8" => Some(DType::U8),
            "int8" => Some(DType::I8),
            "uint16" => Some(DType::U16),
            "int16" => Some(DType::I16),
            "uint32" => Some(DType::U32),
            "int32" => Some(DType::I32),
            "uint64" => Some(DType::U64),
            "int64" => Some(DType::I64),
            "bool" => Some(DType::Bool),
            "complex64" => Some(DType::C32),
            "complex128" => Some(DType::C64),
            _ => None,
        };
        let moved_as = reduced_as.filter(|&dtype| dtype != DType::Bool);
        Self { size, reduced_as, moved_as: moved_as.unwrap_or(DType::Foreign(abbreviate(name))) }
    }
}

/// Four letters that tell a dtype from the others: `e4m3` for `float8_e4m3fn`, `E4M3` for
/// `float8_e4m3fnuz`, and `unt4` for `uint4`.
fn abbreviate(name: &str) -> [u8; 4] {
    let letters = match name.split_once('_') {
        Some((_, format)) if format.ends_with("uz") => format.to_uppercase(),
        Some((_, format)) => format.to_owned(),
        None => format!("{}{}", &name[..1], &name[name.len().saturating_sub(3)..]),
    };
    std::array::from_fn(|index| letters.as_bytes().get(index).copied().unwrap_or(b' '))
}

fn reduce_op(name: &str) -> Option<ReduceOp> {
    Some(match name {
        "SUM" => ReduceOp::Sum,
        "AVG" => ReduceOp::Avg,
        "PRODUCT" => ReduceOp::Product,
        "MIN" => ReduceOp::Min,
        "MAX" => ReduceOp::Max,
        "BAND" => ReduceOp::BitAnd,
        "BOR" => ReduceOp::BitOr,
        "BXOR" => ReduceOp::BitXor,
        _ => return None,
    })
}

/// The parts of PyTorch that are looked up once.
pub(crate) struct Torch {
    plain_classes: [Py<PyAny>; 2],
    dtypes: Vec<(Py<PyAny>, Elements)>,
    /// The operators' numbers and names.
    operators: Vec<(i64, String)>,
    keys_of_tensor: Py<PyAny>,
    keys_of_thread: Py<PyAny>,
    /// The dispatch keys at which a collective goes straight on to a CPU backend.
    idle_keys: u64,
    is_profiling: Py<PyAny>,
    registers_work: Py<PyAny>,
}

fn bits(keys: &Bound<'_, PyAny>) -> PyResult<u64> {
    keys.call_method0(intern!(keys.py(), "raw_repr"))?.extract()
}

impl Torch {
    pub(crate) fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || Self::look_up(&py.import("torch")?))
    }

    fn look_up(torch: &Bound<'_, PyModule>) -> PyResult<Self> {
        let find =
            |path: &str| path.split('.').try_fold(torch.as_any().clone(), |at, it| at.getattr(it));
        let dtype_class = find("dtype")?;
        let mut dtypes = Vec::new();
        for dtype in torch.dict().values() {
            if dtype.get_type().is(&dtype_class) {
                let name = dtype.to_string().replace("torch.", "");
                let elements = Elements::new(&name, dtype.getattr("itemsize")?.extract()?);
                dtypes.push((dtype.unbind(), elements));
            }
        }
        let members = find("distributed.ReduceOp.RedOpType.__members__")?.cast_into::<PyDict>()?;
        let operators = members.iter().map(|(name, op)| Ok((op.extract()?, name.extract()?)));
        let mut idle_keys = 0;
        for key in ["CPU", "AutogradCPU", "AutocastCPU", "ADInplaceOrView", "BackendSelect"] {
            let key = find("_C.DispatchKey")?.getattr(key)?;
            idle_keys |= bits(&find("_C.DispatchKeySet")?.call1((key,))?)?;
        }
        let registers_work = "_C._distributed_c10d._allow_inflight_collective_as_graph_input";
        Ok(Self {
            plain_classes: [find("Tensor")?.unbind(), find("nn.Parameter")?.unbind()],
            dtypes,
            operators: operators.collect::<PyResult<_>>()?,
            keys_of_tensor: find("_C._dispatch_keys")?.unbind(),
            keys_of_thread: find("_C._dispatch_tls_local_include_set")?.unbind(),
            idle_keys,
            is_profiling: find("_C._autograd._profiler_enabled")?.unbind(),
            registers_work: find(registers_work)?.unbind(),
        })
    }

    /// Whether a profiler, mode, tracer or transform is active on this thread. All but the first
    /// work by adding a dispatch key.
    pub(crate) fn is_observed(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(bits(&self.keys_of_thread.bind(py).call0()?)? & !self.idle_keys != 0
            || self.is_profiling.bind(py).call0()?.is_truthy()?)
    }

    /// Whether PyTorch wants to note each work, so that a compiled graph can wait for it.
    pub(crate) fn registers_work(&self, py: Python<'_>) -> PyResult<bool> {
        self.registers_work.bind(py).call0()?.is_truthy()
    }

    pub(crate) fn is_tensor(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        object.is_instance(self.plain_classes[0].bind(object.py()))
    }

    pub(crate) fn is_of_plain_class(&self, object: &Bound<'_, PyAny>) -> bool {
        self.plain_classes.iter().any(|class| object.get_type().is(class))
    }

    /// Whether a tensor's storage is host memory that holds its values. That rules out sparse,
    /// quantized, fake and conjugated tensors, and every kind of wrapper.
    pub(crate) fn is_dense_on_host(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(bits(&self.keys_of_tensor.bind(tensor.py()).call1((tensor,))?)? & !self.idle_keys == 0)
    }

    pub(crate) fn elements(&self, dtype: &Bound<'_, PyAny>) -> PyResult<&Elements> {
        let known = self.dtypes.iter().find(|(known, _)| dtype.is(known));
        let unknown = || PyTypeError::new_err(format!("{dtype} is not one of PyTorch's dtypes"));
        known.map(|(_, elements)| elements).ok_or_else(unknown)
    }

    pub(crate) fn operator(&self, number: i64) -> PyResult<ReduceOp> {
        let known = self.operators.iter().find(|(known, _)| *known == number);
        let name = known.map_or("UNKNOWN", |(_, name)| name);
        let problem = || format!("the c10d_rs backend has no ReduceOp.{name}");
        reduce_op(name).ok_or_else(|| raise(Error::unsupported(problem())))
    }
}
