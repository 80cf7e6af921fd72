//! The planners, which turn an inventory and observed facts into a DAG of tasks. They do no I/O, so the same
//! inputs always give the same plan.

mod action;
mod addons;
mod adoption;
mod adoption_step;
mod builder;
mod cluster_tasks;
mod deploy;
mod describe;
mod desired;
mod diff;
mod drain;
mod etcd_maintenance;
mod fingerprint;
mod graph;
mod handover;
mod key_users;
mod membership;
mod node;
mod node_tasks;
mod object_action;
mod part;
mod pod_restart;
mod policies;
pub mod quorum;
mod reboot;
mod records;
mod remove;
mod resolvers;
mod restore;
mod revocation;
mod rollout;
mod rotation;
mod rotation_checks;
mod rows;
mod safety_check;
mod saved_plan;
pub mod skew;
mod startup;
mod stops;
mod subnets;
mod text_diff;
mod transfers;
mod unattended;
mod undo;
mod verify;

pub use action::{
    Action, Check, Condition, Converge, Drain, EtcdAction, EtcdJoinMode, PreviousGeneration, RestoreStep,
    RotationStep, ServerStops, StatusFreshness, WorkloadTarget,
};
pub use addons::plan_addon_removal;
pub use adoption::{
    check_adoptable_inventory, has_pending_handover, list_health_problems, plan_adoption,
    require_all_reachable,
};
pub use adoption_step::{AdoptionStep, ComponentOnNode, HandBack};
pub use cluster_tasks::CHECK_CONFIG_MAP;
pub use deploy::plan_deploy;
pub use desired::DesiredState;
pub use diff::{Activation, Diff};
pub use drain::{DrainOptions, check_unmanaged_pod_deletion};
pub use etcd_maintenance::{ETCD_ROW, plan_defragmentation, plan_disarm, plan_member_removal};
pub use graph::Plan;
pub use key_users::KeyUsers;
pub use membership::resolve_control_plane;
pub use object_action::{AddonOptions, Apply, Install, PlannedChanges, create_unplanned_disruption_error};
pub use pod_restart::{PodRestarter, RestartPolicy};
pub use reboot::plan_reboot;
pub use records::rebuild_node_records;
pub use remove::{plan_remove, plan_reset};
pub use restore::{check_backup, plan_restore, predict_restored_facts};
pub use revocation::plan_revocation;
pub use rotation::plan_rotation_phase;
pub use rotation_checks::{RotationGoal, RotationRequest, Transition, check_transition, choose_transition};
pub use rows::{UNLISTED_ROW, list_deploy_rows, list_rows};
pub use safety_check::SafetyCheck;
pub use saved_plan::{SavedPlan, SavedTask};
pub use undo::plan_undo;

pub use verify::{list_verify_rows, plan_verify};
