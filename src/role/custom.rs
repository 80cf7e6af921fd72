//! Parses and validates custom roles, which use a subset of the built-in roles' `role.toml` format.

use std::path::Path;

use super::spec::{PartSpec, RoleSpec};
use crate::model::{Error, Result};

/// Parses a custom role's `role.toml`. Parts are renamed to `role.part`, so names are unique across roles.
pub(super) fn parse_role(role: &str, path: &Path, text: &str) -> Result<RoleSpec> {
    let mut spec: RoleSpec = toml::from_str(text).map_err(|error| {
        let line =
            text[..text.floor_char_boundary(error.span().map_or(0, |span| span.start))].matches('\n').count()
                + 1;
        Error::new(
            format!("{}:{line}: {}", path.display(), error.message()),
            "correct this line of `role.toml`",
        )
    })?;
    let build_error = |message: String| {
        Error::new(format!("{}: {message}", path.display()), "correct this key in `role.toml`")
    };
    if !spec.objects.is_empty() || !spec.labels.is_empty() || spec.taint.is_some() {
        return Err(build_error(
            "objects belong in an add-on, and labels and taints in the inventory".into(),
        ));
    }
    if let Some(conflicting_role) = spec.before.iter().find(|role| spec.after.contains(role)) {
        return Err(build_error(format!("the role cannot run both before and after {conflicting_role}")));
    }
    let names: Vec<_> = spec.parts.iter().map(|part| part.name.clone()).collect();
    for (index, part) in spec.parts.iter_mut().enumerate() {
        check_part(part, &names[..index])
            .map_err(|message| build_error(format!("in the part {:?}, {message}", part.name)))?;
        part.after.iter_mut().chain([&mut part.name]).for_each(|name| *name = format!("{role}.{name}"));
    }
    Ok(spec)
}

/// Validates one part of a custom role. `earlier_names` are the parts that the role declares before it.
fn check_part(part: &PartSpec, earlier_names: &[String]) -> Result<(), String> {
    if earlier_names.contains(&part.name) {
        return Err("another part has the same name".into());
    }
    if let Some(unknown) = part.after.iter().find(|name| !earlier_names.contains(name)) {
        return Err(format!("`after` names {unknown:?}, which is not an earlier part of this role"));
    }
    let uses_cluster_pki = !part.keys.is_empty()
        || !part.certificates.is_empty()
        || part.files.iter().any(|file| file.key.is_some());
    if uses_cluster_pki || !part.programs.is_empty() || part.images.is_some() || part.settings.is_some() {
        return Err(
            "keys, certificates, programs, images and settings are for the built-in roles only".into()
        );
    }
    if part.policy != Default::default() || part.ready.iter().any(|check| check.address_key.is_some()) {
        return Err("policy and address_key are for the built-in roles only".into());
    }
    if let Some(file) = part.files.iter().find(|file| file.template.is_some() == file.source.is_some()) {
        return Err(format!("{} needs either a `template` or a `source`", file.path));
    }
    if let Some(mode) = part
        .files
        .iter()
        .filter_map(|file| file.mode)
        .chain(part.directories.values().copied())
        .find(|mode| *mode > 0o7777 || is_decimal_typo(*mode))
    {
        return Err(format!("the mode {mode} is not octal; write it like 0o{mode}"));
    }
    if part.service.as_ref().is_some_and(|unit| !unit.contains('.')) {
        return Err("a service needs its full unit name, such as chrony.service".into());
    }
    check_names(part)
}

/// Rejects names that a shell command could interpret as an option, a path traversal or shell syntax.
fn check_names(part: &PartSpec) -> Result<(), String> {
    let packages = part.packages.iter().flat_map(|package| [&package.name, &package.command]);
    let names = packages
        .chain(part.modules.iter().flat_map(|module| [&module.name, &module.creates]))
        .chain(part.sysctls.keys())
        .chain(&part.service);
    let is_valid_name = |name: &str, allowed_punctuation: &str| {
        !name.is_empty()
            && !name.starts_with('-')
            && !name.contains("..")
            && name.chars().all(|c| c.is_ascii_alphanumeric() || allowed_punctuation.contains(c))
    };
    match names
        .into_iter()
        .find(|name| !is_valid_name(name, "-_.+@:/"))
        .or(Some(&part.name).filter(|name| !is_valid_name(name, "-_")))
    {
        Some(invalid_name) => Err(format!(
            "the name {invalid_name:?} is empty, starts with `-`, or contains `..` or an unsupported character"
        )),
        None => Ok(()),
    }
}

/// Whether `mode` is a common octal mode that was written in decimal, such as `644` for `0o644`.
fn is_decimal_typo(mode: u32) -> bool {
    [400, 440, 444, 500, 550, 555, 600, 640, 644, 660, 664, 700, 750, 755, 770, 775, 777].contains(&mode)
}
