//! The host binaries that the container driver runs.

use crate::lab::tool::Tool;

pub(super) const RUNC: Tool = Tool("runc", "runc");
pub(super) const IP: Tool = Tool("ip", "iproute2");
pub(super) const UNSHARE: Tool = Tool("unshare", "util-linux");
pub(super) const NSENTER: Tool = Tool("nsenter", "util-linux");

pub(super) const HOST_REQUIREMENTS_HINT: &str = "container machines need root with permission to create namespaces, cgroups and overlay mounts, \
                        and a state directory (XDG_STATE_HOME) that is not itself on overlayfs";
