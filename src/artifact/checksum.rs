//! Parses published checksum files in upstream's formats, and computes the checksums of local files.

use std::{
    fmt,
    io::{self, BufRead, BufReader},
    path::Path,
    str::FromStr,
};

use sha2::{Sha256, Sha512};

use crate::model::Digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    Sha256(Digest),
    Sha512([u8; 64]),
}

impl Checksum {
    /// Finds the checksum of `file` in `text`, which is a bare digest or `sha256sum` lines, optionally inside
    /// a signed message.
    pub(super) fn find_in_list(text: &str, file: &str) -> Option<Self> {
        text.trim().parse().ok().or_else(|| {
            text.lines().find_map(|line| {
                let (digest, path) = line.trim().split_once([' ', '\t'])?;
                let name = path.trim_start().trim_start_matches('*').rsplit('/').next()?;
                digest.parse().ok().filter(|_| name == file)
            })
        })
    }

    /// Computes the checksum of the file at `path` with the same algorithm as `self`.
    pub(super) fn compute_for_file(&self, path: &Path) -> io::Result<Self> {
        Ok(match self {
            Self::Sha256(_) => Self::Sha256(hash_file::<Sha256>(path)?.into()),
            Self::Sha512(_) => Self::Sha512(sha2::Digest::finalize(hash_file::<Sha512>(path)?).into()),
        })
    }
}

impl FromStr for Checksum {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut sha512 = [0; 64];
        if hex::decode_to_slice(text, &mut sha512).is_ok() {
            return Ok(Self::Sha512(sha512));
        }
        text.parse().map(Self::Sha256).map_err(|_| {
            format!("{text:?} is not a checksum; write the 64 digits of a SHA-256 or the 128 of a SHA-512")
        })
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sha256(digest) => digest.fmt(f),
            Self::Sha512(bytes) => f.write_str(&hex::encode(bytes)),
        }
    }
}

pub(super) fn hash_file<H: sha2::Digest>(path: &Path) -> io::Result<H> {
    let mut reader = BufReader::with_capacity(1 << 18, fs_err::File::open(path)?);
    let mut hasher = H::new();
    loop {
        let chunk = reader.fill_buf()?;
        let length = chunk.len();
        if length == 0 {
            return Ok(hasher);
        }
        hasher.update(chunk);
        reader.consume(length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_bare_listed_and_signed_checksums() {
        let (expected, other) = (Digest::compute("right"), Digest::compute("wrong"));
        for text in [
            format!("{expected}"),
            format!("{expected}\r\n"),
            format!("{other}  runc.arm64\n{expected}  runc.amd64\n"),
            format!("{expected} *./release/runc.amd64"),
            format!(
                "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA512\n\n{other}  runc.amd64.asc\n\
                 {other}  old-runc.amd64\n{expected}  runc.amd64\n-----BEGIN PGP SIGNATURE-----\n"
            ),
        ] {
            assert_eq!(
                Checksum::find_in_list(&text, "runc.amd64"),
                Some(Checksum::Sha256(expected)),
                "{text}"
            );
        }
    }

    #[test]
    fn finds_nothing_in_a_login_page_or_a_list_of_other_files() {
        assert_eq!(Checksum::find_in_list("<html>Sign in to get runc.amd64</html>", "runc.amd64"), None);
        assert_eq!(
            Checksum::find_in_list(&format!("{}  runc.arm64", Digest::compute("")), "runc.amd64"),
            None
        );
    }
}
