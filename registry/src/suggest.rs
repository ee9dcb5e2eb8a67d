//! Names that resemble a mistyped one.

use crate::conf::DatConf;
use crate::linked;

const MOST_SUGGESTIONS: usize = 3;
const LEAST_SIMILARITY: f64 = 0.6;

/// The names in `conf`, and those of linked providers, that are most like `name`.
pub(crate) fn near(name: &str, conf: &DatConf) -> Vec<String> {
    let (provider, parameters) = name.split_at(name.find(':').unwrap_or(name.len()));
    let configured = conf.names().into_iter().map(|known| (similarity(name, known), known.to_owned()));
    let linked = linked::all().map(|known| (similarity(provider, known.name), format!("{}{parameters}", known.name)));

    let mut near: Vec<_> = configured.chain(linked).filter(|(score, _)| *score >= LEAST_SIMILARITY).collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0));
    near.dedup();
    near.into_iter().take(MOST_SUGGESTIONS).map(|(_, name)| name).collect()
}

fn similarity(given: &str, known: &str) -> f64 {
    // The distance takes quadratic time, and lengths this far apart already settle the matter.
    if given.len() > 4 * known.len() {
        return 0.0;
    }
    strsim::normalized_damerau_levenshtein(&given.trim().to_lowercase(), &known.to_lowercase())
}
