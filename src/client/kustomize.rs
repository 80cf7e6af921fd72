//! Builds a kustomization with kubectl on the operator's computer.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    inventory::Kustomization,
    model::{Context, Error, Result, take_last_lines},
};

const BUILD_TIMEOUT: Duration = Duration::from_secs(120);

/// A private directory with a kubectl. Kustomize runs on copies of its inputs there, so it can read no other file.
pub struct Workspace {
    directory: tempfile::TempDir,
    kubectl: PathBuf,
}

impl Workspace {
    /// Creates the workspace under `parent`. `kubectl` need not be executable; `None` selects the one on `PATH`.
    pub fn create(parent: &Path, kubectl: Option<&Path>) -> Result<Self> {
        fs_err::create_dir_all(parent)?;
        let private = || std::fs::Permissions::from_mode(0o700);
        let directory =
            tempfile::Builder::new().prefix("kustomize-").permissions(private()).tempdir_in(parent)?;
        let Some(source) = kubectl else { return Ok(Self { directory, kubectl: "kubectl".into() }) };
        let kubectl = directory.path().join("kubectl");
        fs_err::copy(source, &kubectl)?;
        fs_err::set_permissions(&kubectl, private())?;
        Ok(Self { directory, kubectl })
    }

    /// Returns the YAML that `kustomization` builds. `downloads` yields the path and contents of its remote files.
    pub async fn build<'a>(
        &self,
        kustomization: &'a Kustomization,
        downloads: impl Iterator<Item = (&'a PathBuf, &'a [u8])>,
    ) -> Result<Vec<u8>> {
        let root = self.directory.path().join("inputs");
        let to_copy_path = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        for (path, bytes) in
            kustomization.files.iter().map(|(path, bytes)| (path, &bytes[..])).chain(downloads)
        {
            let copy_path = to_copy_path(path);
            fs_err::create_dir_all(copy_path.parent().unwrap_or(&root))?;
            fs_err::write(copy_path, bytes)?;
        }
        let mut command = tokio::process::Command::new(&self.kubectl);
        // A generator would read its values from the environment.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).kill_on_drop(true);
        command.arg("kustomize").arg(to_copy_path(&kustomization.directory));
        let reason = format!("cannot build the kustomization in {}", kustomization.directory.display());
        let output = tokio::time::timeout(BUILD_TIMEOUT, command.output())
            .await
            .or_error(&reason, "run `kubectl kustomize` on that directory to see why it is slow")?
            .or_error(&reason, "install kubectl on this computer")?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let message = String::from_utf8_lossy(&output.stderr).replace(&*root.to_string_lossy(), "");
        Err(Error::new(reason, "correct what the message names").with_detail(take_last_lines(&message)))
    }
}
