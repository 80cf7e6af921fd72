//! Extracts a component's binaries from a verified download. Paths in an archive are never used as output
//! paths.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::{self, Path},
};

use flate2::bufread::MultiGzDecoder;

use super::local_file::LocalFile;
use crate::model::{Error, Result};

/// The size limit in bytes for a download of binaries, both compressed and uncompressed.
pub const MAX_ARCHIVE_BYTES: u64 = 2 << 30;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const ARCHIVE_ERROR_FIX: &str =
    "check the component's `version` and `url` under `artifacts.components`, and any mirror";

/// Puts `binaries` in `output_dir`. `download` is a tar archive, optionally gzipped, or the binary itself if
/// there is only one. `source` names the download in errors.
pub fn unpack_binaries(
    download: &Path,
    source: &str,
    binaries: &[&str],
    output_dir: &Path,
) -> Result<Vec<LocalFile>> {
    let mut reader = BufReader::with_capacity(1 << 16, fs_err::File::open(download)?);
    if reader.fill_buf()?.starts_with(&GZIP_MAGIC) {
        extract_tar(MultiGzDecoder::new(reader), source, binaries, output_dir)?;
    } else if let [binary] = binaries {
        fs_err::rename(download, output_dir.join(binary))?;
    } else {
        extract_tar(reader, source, binaries, output_dir)?;
    }
    binaries.iter().map(|binary| Ok(LocalFile::from_disk(output_dir, binary)?)).collect()
}

fn extract_tar(reader: impl Read, source: &str, binaries: &[&str], output_dir: &Path) -> Result<()> {
    let archive_error =
        |reason: String| Error::new(format!("the archive {source} {reason}"), ARCHIVE_ERROR_FIX);
    let convert_read_error = |error: io::Error| match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => error.into(),
        _ => archive_error("cannot be unpacked".into()).with_cause(&error),
    };
    let mut missing: BTreeSet<&str> = binaries.iter().copied().collect();
    let mut archive = tar::Archive::new(reader.take(MAX_ARCHIVE_BYTES));
    for entry in archive.entries().map_err(convert_read_error)? {
        let mut entry = entry.map_err(convert_read_error)?;
        let path = entry.path().map_err(convert_read_error)?.into_owned();
        if !path.components().all(|part| matches!(part, path::Component::Normal(_) | path::Component::CurDir))
        {
            return Err(archive_error(format!(
                "holds the path {path:?}, which is absolute or contains `..`"
            )));
        }
        let binary = binaries.iter().find(|binary| path.ends_with(binary));
        let Some(binary) = binary.filter(|_| entry.header().entry_type().is_file()) else { continue };
        if !missing.remove(binary) {
            return Err(archive_error(format!("holds more than one {binary}")));
        }
        let mut file = BufWriter::with_capacity(1 << 18, fs_err::File::create(output_dir.join(binary))?);
        if io::copy(&mut entry, &mut file).map_err(convert_read_error)? != entry.size() {
            return Err(archive_error(format!(
                "ends in the middle of {binary}, or unpacks to over {MAX_ARCHIVE_BYTES} bytes"
            )));
        }
        file.flush()?;
    }
    if missing.is_empty() {
        Ok(())
    } else {
        Err(archive_error(format!("lacks {}", missing.into_iter().collect::<Vec<_>>().join(", "))))
    }
}
