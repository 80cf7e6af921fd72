//! The "Examples:" section of each command's `--help`.

pub const OVERVIEW: &str = "Examples:
  # Write an inventory, check its machines, then create the cluster
  kprov init
  kprov check inventory.toml
  kprov deploy inventory.toml";

pub const INIT: &str = "Examples:
  # Write inventory.toml in the current directory
  kprov init

  # Write the inventory to another path
  kprov init prod.toml";

pub const IMPORT: &str = "Examples:
  # Convert a Kubespray inventory
  kprov import ansible inventory/prod/hosts.yaml -o prod.toml";

pub const IMPORT_ANSIBLE: &str = "Examples:
  # Convert the hosts, and the variables beside them
  kprov import ansible inventory/prod/inventory.ini -o prod.toml";

pub const IMPORT_CLUSTER: &str = "Examples:
  # Write the inventory that matches the cluster on these machines
  kprov import cluster hosts.toml -o prod.toml";

pub const IMPORT_K0SCTL: &str = "Examples:
  # Write an inventory for the same machines, once they are wiped
  kprov import k0sctl k0sctl.yaml -o prod.toml";

pub const VALIDATE: &str = "Examples:
  # Report every error in an inventory
  kprov validate inventory.toml";

pub const SCHEMA: &str = "Examples:
  # Save the schema for completion in an editor
  kprov schema > inventory.schema.json

  # Print the schema of `kprov status --json`
  kprov schema status";

pub const CHECK: &str = "Examples:
  # Show the warnings, the failures and a summary
  kprov check inventory.toml

  # Also show the checks that passed
  kprov check inventory.toml -v";

pub const PLAN: &str = "Examples:
  # Show the pending changes
  kprov plan inventory.toml

  # Save the plan for `kprov deploy --plan`
  kprov plan inventory.toml -o plan.json

  # Detect drift in CI: exit with status 3 if there are changes
  kprov plan inventory.toml --exit-code";

pub const DEPLOY: &str = "Examples:
  # Create the cluster, or converge it to the inventory
  kprov deploy inventory.toml

  # Deploy to two nodes only
  kprov deploy inventory.toml --only w1,w2

  # Apply a saved plan
  kprov deploy inventory.toml --plan plan.json

  # Test the deploy on local containers
  kprov deploy inventory.toml --dry-run=container";

pub const ADOPT: &str = "Examples:
  # Show what would change, then take the cluster over
  kprov adopt prod.toml --dry-run
  kprov adopt prod.toml

  # Give the cluster back to kubeadm
  kprov adopt prod.toml --undo";

pub const RESULT: &str = "Examples:
  # Follow the latest run until it ends
  kprov result --wait

  # Save the latest run of a cluster as a web page
  kprov result --cluster prod --html run.html";

pub const RUNS: &str = "Examples:
  # List the runs, newest first
  kprov runs";

pub const LOGS: &str = "Examples:
  # Show one node's output from the latest run
  kprov logs --node w1";

pub const CANCEL: &str = "Examples:
  # Cancel a run by the id that `kprov runs` shows
  kprov cancel 20270104-061611-15e5";

pub const STATUS: &str = "Examples:
  # Show the cluster's health
  kprov status inventory.toml

  # Print it as JSON, for monitoring
  kprov status inventory.toml --json";

pub const VERIFY: &str = "Examples:
  # Test every node that runs pods
  kprov verify inventory.toml

  # Test one node
  kprov verify inventory.toml --only w1";

pub const ETCD: &str = "Examples:
  # Show the members, alarms and database sizes
  kprov etcd inventory.toml status

  # Defragment the members
  kprov etcd inventory.toml defrag";

pub const ETCDCTL: &str = "Examples:
  # List the members
  kprov etcdctl inventory.toml -- member list -w table";

pub const CERTS: &str = "Examples:
  # List the certificates and their expiry dates
  kprov certs inventory.toml

  # Renew all certificates
  kprov certs inventory.toml --renew";

pub const EXEC: &str = "Examples:
  # Show each node's kernel version
  kprov exec inventory.toml -- uname -r

  # Run a pipeline on the workers, two at a time
  kprov exec inventory.toml --only worker --parallel 2 -- sh -c 'dmesg | tail -n 5'";

pub const SSH: &str = "Examples:
  # Open a root shell on w1
  kprov ssh inventory.toml w1";

pub const REBOOT: &str = "Examples:
  # Reboot every node
  kprov reboot inventory.toml

  # Upgrade OS packages on each worker, then reboot it
  kprov reboot inventory.toml worker --run 'apt-get -y upgrade'";

pub const REMOVE: &str = "Examples:
  # Drain, remove and wipe two nodes
  kprov remove inventory.toml w1 w2

  # Remove an add-on
  kprov remove inventory.toml --addon shop";

pub const RESET: &str = "Examples:
  # Wipe the cluster named prod
  kprov reset inventory.toml --confirm prod";

pub const BACKUP: &str = r#"Examples:
  # Encrypt with a passphrase
  kprov backup inventory.toml -o prod.age

  # Encrypt to an SSH public key
  kprov backup inventory.toml -o prod.age --recipient "$(cat ~/.ssh/id_ed25519.pub)""#;

pub const RESTORE: &str = "Examples:
  # Restore a backup that was encrypted with a passphrase
  kprov restore inventory.toml prod.age --confirm prod

  # Restore a backup that was encrypted to an SSH key
  kprov restore inventory.toml prod.age --confirm prod --identity ~/.ssh/id_ed25519";

pub const DIAGNOSE: &str = "Examples:
  # Write an archive to attach to a bug report
  kprov diagnose inventory.toml -o diagnostics.tar.gz";

pub const KUBECONFIG: &str = "Examples:
  # Save a kubeconfig for alice that expires in 12 hours
  kprov kubeconfig inventory.toml --user alice --ttl 12h > alice.kubeconfig

  # Save one that has only the rights of two groups
  kprov kubeconfig inventory.toml --user bob --group developers oncall > bob.kubeconfig";

pub const CREDENTIALS: &str = "Examples:
  # List the kubeconfigs
  kprov credentials inventory.toml list

  # Revoke all of alice's
  kprov credentials inventory.toml revoke alice";

pub const ROTATE: &str = "Examples:
  # Replace every key, or continue doing so
  kprov rotate inventory.toml all

  # Change to a new CA, but accept the old kubeconfigs until the next run
  kprov rotate inventory.toml ca --pause";

pub const KUBECTL: &str = "Examples:
  # List the nodes
  kprov kubectl inventory.toml get nodes

  # Apply a local manifest
  kprov kubectl inventory.toml apply -f - < app.yaml";

pub const BUNDLE: &str = "Examples:
  # Download the artifacts for both architectures
  kprov bundle inventory.toml -o bundle --arch amd64,arm64";

pub const COMPLETIONS: &str = "Examples:
  # Install the completions for fish
  kprov completions fish > ~/.config/fish/completions/kprov.fish";

pub const MAN: &str = "Examples:
  # Install the man pages for this user
  kprov man ~/.local/share/man/man1";

pub const AGENT: &str = "Examples:
  # Serve /srv/kprov/NAME/inventory.toml on 127.0.0.1:7420
  kprov agent --dir /srv/kprov";

pub const LAB: &str = "Examples:
  # Start a local machine for each node
  kprov lab up inventory.toml -o lab.toml

  # Deploy to the lab
  kprov deploy lab.toml

  # Remove the lab
  kprov lab down lab.toml";

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use crate::cli::dispatch::Cli;

    #[test]
    fn every_command_has_examples_that_parse() {
        for command in Cli::command().get_subcommands() {
            let name = command.get_name();
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains(&format!("  kprov {name}")), "`kprov {name}` has no example");
            for example in help.lines().filter(|line| line.starts_with("  kprov ")) {
                let arguments =
                    shlex::split(example).unwrap().into_iter().take_while(|word| word != "<" && word != ">");
                if let Err(error) = Cli::try_parse_from(arguments) {
                    panic!("`{example}` does not parse: {error}");
                }
            }
        }
    }
}
