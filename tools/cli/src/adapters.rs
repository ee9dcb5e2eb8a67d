//! Which adapters a command looks at.

use udapl::conf::DatConf;

/// The names that were `given`, or if there are none, all that need no configuration and all that `conf` has.
pub fn names(given: &[String], conf: &DatConf) -> Vec<String> {
    if !given.is_empty() {
        return given.to_vec();
    }
    let configured = conf.names();
    let discovered = udapl::discover().into_iter().map(|entry| entry.name);
    let unconfigured = discovered.filter(|name| !configured.contains(&name.as_str()));
    unconfigured.chain(configured.iter().map(|&name| name.into())).collect()
}
