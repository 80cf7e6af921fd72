//! The download cache. The holder of an entry's lock builds it under `partial/`, then renames it into
//! `artifacts/`, so every entry in `artifacts/` is complete.

use std::{
    fs::TryLockError,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use super::{disk::run_blocking, local_file::LocalFile};
use crate::model::{Context, Error, Result};

const INDEX_FILE: &str = "files.json";

/// The file lock is polled, because a thread that blocks on it cannot be cancelled.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The paths of one cache key: its finished directory, its partial directory and its lock file.
pub struct CacheEntry {
    dir: PathBuf,
    partial_dir: PathBuf,
    lock_path: PathBuf,
}

impl CacheEntry {
    pub fn new(cache_dir: &Path, key: &str) -> Self {
        let [dir, partial_dir, lock_path] =
            ["artifacts", "partial", "locks"].map(|subdirectory| cache_dir.join(subdirectory).join(key));
        Self { dir, partial_dir, lock_path }
    }

    /// The entry's files, or `None` if the entry is absent or a file has the wrong size.
    pub fn read_files(&self) -> Option<Vec<LocalFile>> {
        let mut files: Vec<LocalFile> =
            serde_json::from_slice(&fs_err::read(self.dir.join(INDEX_FILE)).ok()?).ok()?;
        for file in &mut files {
            file.path = self.dir.join(&file.name);
        }
        files.iter().all(LocalFile::has_expected_size).then_some(files)
    }

    /// Returns the entry's files. On a cache miss, `build` must write them to [`Workspace::output_dir`].
    pub async fn get_or_build<F>(&self, build: impl FnOnce(Workspace) -> F) -> Result<Vec<LocalFile>>
    where
        F: Future<Output = Result<Vec<LocalFile>>>,
    {
        if let Some(files) = self.read_files() {
            return Ok(files);
        }
        let workspace = self.acquire_lock().await?;
        if let Some(files) = self.read_files() {
            return Ok(files);
        }
        let result = async {
            remove_dir_if_exists(&workspace.output_dir())?;
            fs_err::create_dir_all(workspace.output_dir())?;
            self.publish(&workspace, &build(workspace.clone()).await?)
        }
        .await;
        // After a transient error, keep the partial downloads for the next attempt to resume.
        if !result.as_ref().is_err_and(|error| error.is_transient) {
            workspace.run_blocking(|workspace| Ok(remove_dir_if_exists(&workspace.dir)?)).await.ok();
        }
        result
    }

    /// Writes the index, and moves the workspace's output into `artifacts/`.
    fn publish(&self, workspace: &Workspace, files: &[LocalFile]) -> Result<Vec<LocalFile>> {
        let index = serde_json::to_vec(files).or_internal_error("cannot write a cache entry's index")?;
        fs_err::write(workspace.output_dir().join(INDEX_FILE), index)?;
        remove_dir_if_exists(&self.dir)?;
        create_parent(&self.dir)?;
        fs_err::rename(workspace.output_dir(), &self.dir)?;
        Ok(files.iter().map(|file| LocalFile { path: self.dir.join(&file.name), ..file.clone() }).collect())
    }

    /// Deletes the entry if a file fails its digest check. A valid entry stays, because other uploads may be
    /// reading it.
    pub async fn evict_if_corrupt(&self) -> Result<()> {
        let workspace = self.acquire_lock().await?;
        let (dir, files) = (self.dir.clone(), self.read_files());
        let is_valid = move || files.is_some_and(|files| files.iter().all(LocalFile::has_expected_digest));
        workspace
            .run_blocking(move |_| if is_valid() { Ok(()) } else { Ok(remove_dir_if_exists(&dir)?) })
            .await
    }

    async fn acquire_lock(&self) -> Result<Workspace> {
        create_parent(&self.lock_path)?;
        let file = fs_err::File::create(&self.lock_path)?.into_file();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Workspace { dir: self.partial_dir.clone(), _lock: Arc::new(file) }),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
                Err(TryLockError::Error(error)) => {
                    let fix = "set `KPROV_CACHE_DIR` to a directory on a local disk";
                    return Err(error).or_error(format!("cannot lock {}", self.lock_path.display()), fix);
                }
            }
        }
    }
}

/// The directory in which a cache entry is built, and the lock on it.
#[derive(Clone)]
pub struct Workspace {
    dir: PathBuf,
    _lock: Arc<std::fs::File>,
}

impl Workspace {
    /// The path for the download `name`, which is kept after an interruption.
    pub fn download_path(&self, name: impl ToString) -> PathBuf {
        self.dir.join(name.to_string())
    }

    pub fn output_dir(&self) -> PathBuf {
        self.dir.join("output")
    }

    /// Runs `work` on the blocking pool. `work` outlives a cancelled caller, so it holds the lock too.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let workspace = self.clone();
        run_blocking(move || work(&workspace)).await
    }
}

pub fn build_corruption_error(file: &LocalFile) -> Error {
    let reason = format!("{} was damaged in the cache, and has been deleted", file.path.display());
    Error::new(reason, "run the command again").into_transient()
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs_err::create_dir_all)
}

fn remove_dir_if_exists(dir: &Path) -> io::Result<()> {
    match fs_err::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
