//! Strings that must not appear in terminal output, journals or command lines.

use secrecy::{ExposeSecret, SecretString};

/// A secret string. It implements neither `Display` nor `Serialize`, and `Debug` redacts the value.
#[derive(Clone, Debug)]
pub struct Secret(SecretString);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into().into())
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}
