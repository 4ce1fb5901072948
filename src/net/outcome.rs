//! Completes the calls that the socket layer leaves to the kernel.

use crate::runtime::{Outcome, Stop};
use crate::sys::Result;

/// Returns the result of `outcome`, or calls `kernel` if the socket layer has passed the call on.
pub fn or_kernel<T>(outcome: Outcome<T>, kernel: impl FnOnce() -> Result<T>) -> Result<T> {
    match outcome {
        Ok(value) => Ok(value),
        Err(Stop::Fail(errno)) => Err(errno),
        Err(Stop::Pass) => kernel(),
    }
}
