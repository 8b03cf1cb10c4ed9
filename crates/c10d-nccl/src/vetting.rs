//! What NCCL cannot do, refused before anything is sent.

use c10d_core::backend::{Intent, Refusal};
use c10d_core::call::{Message, Payload};
use c10d_core::{Location, View};

use crate::buffer::FOREIGN;
use crate::job::Job;
use crate::plan;
use crate::resources::StreamRef;

fn is_on_device(view: View<'_>) -> bool {
    view.location() != Location::Host
}

pub(crate) fn has_device_buffer(messages: &[Message<'_>]) -> bool {
    messages.iter().any(|message| is_on_device(message.view()))
}

impl Job {
    pub(crate) fn vet(&self, request: Intent<'_>) -> Result<(), Refusal> {
        match request {
            Intent::Collective { collective, input, output } => {
                let views = || input.into_iter().chain([output]);
                for view in views() {
                    self.vet_device(view)?;
                }
                if let Some(reducer) = plan::unsupported_reduction(collective)
                    && views().any(is_on_device)
                {
                    return Err(Refusal::Unsupported(format!(
                        "NCCL has no {} of {}; use another type, or host buffers",
                        reducer.op(),
                        reducer.dtype()
                    )));
                }
            }
            Intent::Transfer(messages) if has_device_buffer(messages) => {
                for message in messages {
                    self.vet_device(message.view())?;
                }
                if let Some(reason) = messages.iter().find_map(unsupported_reason) {
                    return Err(Refusal::Unsupported(reason.into()));
                }
            }
            Intent::Post(message) if is_on_device(message.view()) => {
                let reason = "NCCL's sends and receives block each other unless they are issued \
                              together; use `batch`, which does not wait for the device";
                return Err(Refusal::Unsupported(reason.into()));
            }
            Intent::Closure => self.vet_stream(StreamRef::PER_THREAD)?,
            _ => {}
        }
        Ok(())
    }

    fn vet_device(&self, view: View<'_>) -> Result<(), Refusal> {
        let problem = match view.location() {
            Location::Device { ordinal: FOREIGN, .. } => {
                "the buffer is not in its device's primary context; \
                 make it with `CudaContext::new`"
                    .to_owned()
            }
            Location::Device { ordinal, .. } if ordinal != self.ordinal => format!(
                "the buffer is on device {ordinal}, and the group on device {}; \
                 see the builder's `device`",
                self.ordinal
            ),
            _ => return StreamRef::of(view).map_or(Ok(()), |(_, stream)| self.vet_stream(stream)),
        };
        Err(Refusal::Invalid(problem))
    }

    fn vet_stream(&self, stream: StreamRef<'_>) -> Result<(), Refusal> {
        if stream.is_capturing(&*self.gpu) {
            let reason = "a call cannot be captured in a CUDA graph, where nothing would keep its \
                          deadline; end the capture first";
            return Err(Refusal::Unsupported(reason.into()));
        }
        Ok(())
    }
}

/// Why NCCL cannot carry a message of a batch that has a device buffer in it.
fn unsupported_reason(message: &Message<'_>) -> Option<&'static str> {
    match message {
        _ if !is_on_device(message.view()) => {
            Some("NCCL cannot send host and device buffers together; make two calls")
        }
        Message { tag: 1.., .. } => {
            Some("NCCL has no tags; messages between devices need tag 0, and match in order")
        }
        Message { peer: None, .. } => {
            Some("NCCL cannot receive from any rank; announce the sender in a host message")
        }
        Message { payload: Payload::RecvUpTo(_), .. } => {
            Some("NCCL cannot receive a shorter message; announce the length in a host message")
        }
        _ => None,
    }
}
