//! Tests that each node receives VXLAN packets. The test reads the VXLAN device's packet counter, so it needs
//! no firewall rule.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;

use crate::{
    inventory::{Cluster, Plugin, Routing},
    model::NodeName,
    remote::{Hosts, Operation},
    resource::OVERLAY_COUNTER_PATH,
    ssh::Input,
    state::Facts,
};

const ATTEMPT_COUNT: u32 = 3;

/// Sends a datagram from each node to the next in a ring. Maps each node that received nothing to its sender,
/// and omits pairs that cannot be tested.
pub async fn find_overlay_faults(
    cluster: &Cluster,
    facts: &Facts,
    hosts: &Hosts,
) -> BTreeMap<NodeName, NodeName> {
    if (cluster.network.plugin, cluster.network.routing) != (Plugin::Builtin, Routing::Vxlan) {
        return BTreeMap::new();
    }
    let nodes = cluster.nodes.values().filter(|node| !node.maintenance && !facts.is_node_removed(&node.name));
    let ring: Vec<_> = nodes
        .filter_map(|node| {
            Some((
                &node.name,
                facts
                    .require_joined_machine(&node.name)
                    .ok()?
                    .record
                    .as_ref()?
                    .registration
                    .subnet?
                    .network(),
            ))
        })
        .collect();
    let pairs = ring.iter().zip(ring.iter().cycle().skip(1)).filter(|(sender, receiver)| sender != receiver);
    let pair_tests = pairs.map(async |(&(sender, _), &(receiver, gateway))| {
        let read_counter = async || hosts[receiver].read_file(OVERLAY_COUNTER_PATH).await.ok().flatten();
        let initial_count = read_counter().await?;
        for attempt in 0..ATTEMPT_COUNT {
            hosts[sender]
                .apply(&[Operation::SendDatagram(gateway)], Input::None, "send a datagram")
                .await
                .ok()?;
            tokio::time::sleep(attempt * Duration::from_millis(200)).await;
            if read_counter().await? != initial_count {
                return None;
            }
        }
        Some((receiver.clone(), sender.clone()))
    });
    join_all(pair_tests).await.into_iter().flatten().collect()
}
