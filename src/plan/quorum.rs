//! Decides whether a server may stop, and whether an etcd member may join or leave.

use std::net::Ipv4Addr;

use crate::{
    model::{Error, ErrorKind, NodeName, Result},
    resource::Server,
    state::{Member, MemberId, ServiceHealth},
};

/// Whether an etcd member or an API server may stop without causing an outage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopDecision {
    Safe,
    /// Too few other replicas are serving, but the target reports that it is not serving either. A leader
    /// election can cause a single such report.
    NotServing,
    /// The stop would cause an outage, for the given reason.
    Unsafe(String),
}

fn get_quorum_size(voter_count: usize) -> usize {
    voter_count / 2 + 1
}

/// Decides whether a replica of `server` whose health is `target` may stop. `others` are the other voters or
/// masters, by name. Unknown health counts as serving for `target`, and as not serving for `others`.
pub fn decide_stop(
    server: Server,
    target: &ServiceHealth,
    others: &[(String, ServiceHealth)],
) -> StopDecision {
    let not_serving: Vec<_> =
        others.iter().filter(|(_, health)| !health.is_serving()).map(|(name, _)| name.as_str()).collect();
    let (total, serving_count) = (others.len() + 1, others.len() - not_serving.len());
    let required = if server == Server::Etcd { get_quorum_size(total) } else { 1 };
    if *target == ServiceHealth::Down || serving_count >= required {
        return StopDecision::Safe;
    }
    if !target.may_be_serving() {
        return StopDecision::NotServing;
    }
    StopDecision::Unsafe(match server {
        Server::Etcd if not_serving.is_empty() => format!("etcd needs all of its {total} members"),
        Server::Etcd => format!(
            "etcd needs {required} of its {total} members, and with {} down only {serving_count} would be left",
            not_serving.join(", ")
        ),
        Server::Api => "no other API server is ready".into(),
    })
}

/// Decides whether the etcd member at `address` may stop. A learner or a non-member always may.
pub fn decide_member_stop(members: &[Member], address: Ipv4Addr) -> StopDecision {
    let voters = members.iter().filter(|member| !member.is_learner);
    let (targets, others): (Vec<_>, Vec<_>) = voters.partition(|voter| voter.address == Some(address));
    let others: Vec<_> = others.iter().map(|other| (other.display_name(), other.health.clone())).collect();
    targets.first().map_or(StopDecision::Safe, |target| decide_stop(Server::Etcd, &target.health, &others))
}

/// Fails unless etcd has a quorum both before and after the removal of `target`.
pub fn check_member_removal(members: &[Member], target: &Member) -> Result<()> {
    let voters = members.iter().filter(|member| !member.is_learner);
    let count_serving = |voters: &[&Member]| voters.iter().filter(|voter| voter.health.is_serving()).count();
    let (all_voters, remaining): (Vec<_>, Vec<_>) =
        (voters.clone().collect(), voters.filter(|voter| voter.id != target.id).collect());
    let reason = if remaining.is_empty() {
        "it is etcd's only member".into()
    } else if count_serving(&all_voters) < get_quorum_size(all_voters.len()) {
        format!(
            "etcd has lost its quorum: {} of {} members are serving",
            count_serving(&all_voters),
            all_voters.len()
        )
    } else if count_serving(&remaining) < get_quorum_size(remaining.len()) {
        format!(
            "only {} of the {} members that would remain are serving",
            count_serving(&remaining),
            remaining.len()
        )
    } else {
        return Ok(());
    };
    let fix =
        "first repair the members that are down with `kprov deploy`, or remove them with `kprov remove`";
    Err(Error::new(format!("{} cannot leave etcd: {reason}", target.display_name()), fix)
        .with_kind(ErrorKind::UnsafeToStop))
}

/// The next step that brings a machine without data into etcd.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JoinStep {
    /// A member that lost its data must not rejoin under its old id, because it has lost its Raft votes.
    RemoveStaleMember(MemberId),
    AddLearner,
    /// The member has been added but has never started.
    Start,
}

/// Finds the member that matches `address` or `name`.
pub fn find_member<'a>(
    members: &'a [Member],
    name: &NodeName,
    address: Option<Ipv4Addr>,
) -> Option<&'a Member> {
    members
        .iter()
        .find(|member| address.is_some() && member.address == address || member.name == name.as_str())
}

/// Returns the next step of the join of node `name`. The error is transient if a retry may succeed.
pub fn decide_join_step(members: &[Member], name: &NodeName, address: Ipv4Addr) -> Result<JoinStep> {
    let create_error = |reason: String, fix: String| {
        Error::new(format!("{name} cannot join etcd: {reason}"), fix).with_kind(ErrorKind::EtcdUnavailable)
    };
    match find_member(members, name, Some(address)) {
        None => {
            if let Some(learner) = members.iter().find(|member| member.is_learner) {
                let reason = format!(
                    "etcd allows one learner at a time, and an unfinished join left {}",
                    learner.display_name()
                );
                return Err(create_error(
                    reason,
                    format!("run `kprov etcd INVENTORY remove-member {}`, then deploy again", learner.id),
                ));
            }
            match members.iter().find(|member| !member.health.is_serving()) {
                Some(down) => {
                    let fix = format!(
                        "repair that member with `kprov deploy`, or run `kprov etcd INVENTORY remove-member {}`",
                        down.id
                    );
                    Err(create_error(
                        format!("etcd accepts no new member while {} is down", down.display_name()),
                        fix,
                    )
                    .into_transient())
                }
                None => Ok(JoinStep::AddLearner),
            }
        }
        Some(existing) if !existing.has_started && existing.address == Some(address) => Ok(JoinStep::Start),
        Some(existing) if existing.health.is_serving() => {
            let reason =
                format!("etcd has a working member named {}, though this machine has no data", existing.name);
            Err(create_error(reason, format!("check the address and `etcd.data_dir` of {name}"))
                .into_transient())
        }
        Some(existing) => check_member_removal(members, existing)
            .map(|()| JoinStep::RemoveStaleMember(existing.id))
            .map_err(Error::into_transient),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One voter for each letter: `H`ealthy, `A`larmed, `N`ot serving, `D`own or `U`nknown.
    fn create_members(states: &str) -> Vec<Member> {
        let create_member = |(number, state): (u8, char)| Member {
            id: MemberId(number.into()),
            name: format!("m{number}"),
            address: Some([192, 0, 2, number].into()),
            has_started: true,
            is_learner: false,
            health: match state {
                'H' => ServiceHealth::Healthy,
                'D' => ServiceHealth::Down,
                'U' => ServiceHealth::Unknown(String::new()),
                _ => ServiceHealth::Degraded { reason: String::new(), is_serving: state == 'A' },
            },
        };
        (1..).zip(states.chars()).map(create_member).collect()
    }

    const FIRST_MEMBER_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    #[test]
    fn member_stops_only_if_others_keep_quorum() {
        for states in ["HHH", "AAA", "DHH", "UHH", "DDD"] {
            assert_eq!(
                decide_member_stop(&create_members(states), FIRST_MEMBER_ADDRESS),
                StopDecision::Safe,
                "{states}"
            );
        }
        for states in ["HH", "HHD", "HHU", "UHD", "AAN"] {
            assert!(
                matches!(
                    decide_member_stop(&create_members(states), FIRST_MEMBER_ADDRESS),
                    StopDecision::Unsafe(_)
                ),
                "{states}"
            );
        }
        assert_eq!(
            decide_member_stop(&create_members("NND"), FIRST_MEMBER_ADDRESS),
            StopDecision::NotServing
        );
    }

    #[test]
    fn member_without_data_is_removed_before_rejoining() {
        let name = "m1".parse().unwrap();
        let get_reason =
            |members: &[Member], address| decide_join_step(members, &name, address).unwrap_err().reason;
        assert_eq!(
            decide_join_step(&create_members("DHH"), &name, FIRST_MEMBER_ADDRESS),
            Ok(JoinStep::RemoveStaleMember(MemberId(1)))
        );
        assert_eq!(
            decide_join_step(&create_members("DHH")[1..], &name, FIRST_MEMBER_ADDRESS),
            Ok(JoinStep::AddLearner)
        );
        assert!(get_reason(&create_members("HHH"), [192, 0, 2, 9].into()).contains("working member"));
        assert!(get_reason(&create_members("HHD")[1..], FIRST_MEMBER_ADDRESS).contains("while m3 is down"));
        assert!(get_reason(&create_members("DDH"), FIRST_MEMBER_ADDRESS).contains("lost its quorum"));
    }
}
