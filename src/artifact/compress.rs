//! The compressed copy of an artifact for slow links, which is built once and cached.

use std::{
    io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    path::Path,
};

use flate2::{Compression, bufread::GzEncoder};

use super::{
    cache::CacheEntry,
    local_file::{LocalFile, concatenate_files},
};
use crate::model::{Digest, Error, ErrorKind, Result};

const COMPRESSED_FILE: &str = "files.gz";
const SAMPLE_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 1 << 18;

/// The cache entry for the compressed copy of `files`. It has no file if they are incompressible.
pub(super) fn get_cache_entry(cache_dir: &Path, files: &[LocalFile]) -> CacheEntry {
    let digests: String = files.iter().map(|file| file.sha256.to_string()).collect();
    CacheEntry::new(cache_dir, &format!("{}-gzip", Digest::compute(digests)))
}

/// Returns the gzip stream of the concatenation of `files`, or `None` if they are incompressible.
pub(super) async fn get_or_compress(cache_dir: &Path, files: &[LocalFile]) -> Result<Option<LocalFile>> {
    let entry = get_cache_entry(cache_dir, files);
    let files = files.to_vec();
    let compressed_files = entry.get_or_build(|workspace| async move {
        workspace.run_blocking(move |workspace| compress_files(&files, &workspace.output_dir())).await
    });
    Ok(compressed_files.await?.pop())
}

fn compress_files(files: &[LocalFile], output_dir: &Path) -> Result<Vec<LocalFile>> {
    if !files.iter().max_by_key(|file| file.size).map_or(Ok(false), is_compressible)? {
        return Ok(Vec::new());
    }
    // The compressed copy of a corrupt file would match its own digest, and so never be evicted.
    if let Some(file) = files.iter().find(|file| !file.has_expected_digest()) {
        let reason = format!("{} does not match its digest", file.path.display());
        return Err(Error::new(reason, "run the command again").with_kind(ErrorKind::DigestMismatch));
    }
    let mut output =
        BufWriter::with_capacity(BUFFER_BYTES, fs_err::File::create(output_dir.join(COMPRESSED_FILE))?);
    io::copy(&mut create_encoder(concatenate_files(files)?), &mut output)?;
    output.flush()?;
    Ok(vec![LocalFile::from_disk(output_dir, COMPRESSED_FILE)?])
}

/// Whether gzip shrinks a sample from the middle of `file` by a tenth. Most images have compressed layers.
fn is_compressible(file: &LocalFile) -> io::Result<bool> {
    let mut reader = fs_err::File::open(&file.path)?;
    reader.seek(SeekFrom::Start(file.size.saturating_sub(SAMPLE_BYTES) / 2))?;
    let compressed_size = io::copy(&mut create_encoder(reader.take(SAMPLE_BYTES)), &mut io::sink())?;
    Ok(10 * compressed_size < 9 * file.size.min(SAMPLE_BYTES))
}

fn create_encoder(reader: impl Read) -> impl Read {
    GzEncoder::new(BufReader::with_capacity(BUFFER_BYTES, reader), Compression::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_file(dir: &Path, name: &str, contents: &[u8]) -> LocalFile {
        fs_err::write(dir.join(name), contents).unwrap();
        LocalFile::from_disk(dir, name).unwrap()
    }

    #[tokio::test]
    async fn files_are_compressed_once_and_again_after_corruption() {
        let dir = tempfile::tempdir().unwrap();
        let contents = [vec![1; 5000], vec![2; 3000]];
        let files = [write_file(dir.path(), "a", &contents[0]), write_file(dir.path(), "b", &contents[1])];
        let compressed = get_or_compress(dir.path(), &files).await.unwrap().unwrap();
        let mut decompressed = Vec::new();
        let stream = fs_err::File::open(&compressed.path).unwrap();
        flate2::read::GzDecoder::new(stream).read_to_end(&mut decompressed).unwrap();
        assert_eq!(decompressed, contents.concat());

        // A cache hit does not read the damaged input.
        fs_err::write(&files[0].path, [3; 5000]).unwrap();
        assert_eq!(get_or_compress(dir.path(), &files).await.unwrap().as_ref(), Some(&compressed));
        fs_err::write(&compressed.path, vec![0; compressed.size as usize]).unwrap();
        get_cache_entry(dir.path(), &files).evict_if_corrupt().await.unwrap();
        assert_eq!(get_or_compress(dir.path(), &files).await.unwrap_err().kind, ErrorKind::DigestMismatch);
        fs_err::write(&files[0].path, &contents[0]).unwrap();
        assert!(get_or_compress(dir.path(), &files).await.unwrap().unwrap().has_expected_digest());
    }

    #[tokio::test]
    async fn incompressible_files_have_no_compressed_copy() {
        let dir = tempfile::tempdir().unwrap();
        let mut contents = vec![0; 100_000];
        fastrand::Rng::with_seed(1).fill(&mut contents);
        let files = [write_file(dir.path(), "image.tar", &contents)];
        assert_eq!(get_or_compress(dir.path(), &files).await.unwrap(), None);
    }
}
