//! An observation that distinguishes "could not be read" from "empty".

use super::{Error, ErrorKind, Result};

/// A value read from the cluster, or the error that prevented the read.
#[derive(Clone, Debug)]
pub enum Observed<T> {
    Known(T),
    /// The read failed with this error, or was not attempted.
    Unknown(Error),
}

impl<T> Observed<T> {
    pub fn as_known(&self) -> Option<&T> {
        match self {
            Self::Known(value) => Some(value),
            Self::Unknown(_) => None,
        }
    }

    /// The value, or an error whose reason is `reason` and whose detail is the cause.
    pub fn require(&self, reason: &str) -> Result<&T> {
        match self {
            Self::Known(value) => Ok(value),
            Self::Unknown(cause) => Err(Error::new(reason, &cause.fix)
                .with_detail(cause.to_string())
                .with_kind(ErrorKind::StateUnknown)),
        }
    }
}

impl<T> Default for Observed<T> {
    fn default() -> Self {
        Self::Unknown(Error::new("no server was queried", "run `kprov status` to see which nodes answer"))
    }
}

impl<T> From<Result<T>> for Observed<T> {
    fn from(result: Result<T>) -> Self {
        result.map_or_else(Self::Unknown, Self::Known)
    }
}
