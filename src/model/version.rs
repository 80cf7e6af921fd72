//! `MAJOR.MINOR.PATCH` version numbers.

use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// Parses the version from the tag of an image `reference`, such as `v1.14.7` or `3.2.21-alpine`.
    pub fn from_image_tag(reference: &str) -> Option<Self> {
        let (_, tag) = reference.split('@').next()?.rsplit_once(':')?;
        tag.split('-').next()?.parse().ok()
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.strip_prefix(['v', 'V']).unwrap_or(text);
        match numbers.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[major, minor, patch]) => Ok(Self { major, minor, patch }),
            Ok(&[major, minor]) => {
                Err(format!("{text:?} lacks its patch number; write it like \"{major}.{minor}.0\""))
            }
            _ => Err(format!("{text:?} is not a version; write three numbers, like \"1.37.4\"")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

super::impl_string_serde!(Version);
