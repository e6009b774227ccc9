//! Gives the few places for labels to the heaviest names, and counts the rest as `other`.
//!
//! A name that loses its place takes its series with it. What it was counted for stays counted
//! there and is not moved to `other`, and if it comes back it goes on from there, so no counter
//! runs backwards or jumps.

use std::collections::HashMap;

const MAX_CANDIDATES: usize = 512;
pub const OTHER: &str = "other";
/// Past weight counts for half after this long.
const HALF_LIFE_NS: f64 = 60e9;
/// A place changes hands only for this many times the weight, so that series do not flap.
const TAKEOVER: f64 = 2.0;
const EXPIRY_NS: u64 = 900_000_000_000;

/// What is counted for each name.
pub trait Amount: Copy + Default {
    fn plus(&self, other: &Self) -> Self;
    /// Names compete for places by this.
    fn weight(&self) -> u64;
}

#[derive(Default)]
struct Entry<A> {
    weight: f64,
    active_ns: u64,
    has_place: bool,
    /// What it has gained while it had a place.
    total: A,
}

#[derive(Default)]
pub struct Ranking<A, const PLACES: usize> {
    entries: HashMap<String, Entry<A>>,
    other: A,
    /// What the kernel's table had no room for.
    overflow: A,
    updated_ns: u64,
}

impl<A: Amount, const PLACES: usize> Ranking<A, PLACES> {
    pub fn add(
        &mut self,
        now_ns: u64,
        gains: impl Iterator<Item = (Option<String>, A)>,
        overflow: A,
    ) {
        let decay = 0.5f64.powf(now_ns.saturating_sub(self.updated_ns) as f64 / HALF_LIFE_NS);
        self.updated_ns = now_ns;
        self.overflow = overflow;
        self.entries.retain(|_, entry| now_ns.saturating_sub(entry.active_ns) < EXPIRY_NS);
        self.entries.values_mut().for_each(|entry| entry.weight *= decay);

        let gains: Vec<_> =
            gains.map(|(name, gain)| (name.filter(|name| name != OTHER), gain)).collect();
        for (name, gain) in gains.iter().filter_map(|(name, gain)| Some((name.as_ref()?, gain))) {
            let entry = self.entries.entry(name.clone()).or_default();
            entry.weight += gain.weight() as f64;
            entry.active_ns = now_ns;
        }
        self.assign_places();
        for (name, gain) in gains {
            let entry = name.and_then(|name| self.entries.get_mut(&name));
            let total = entry
                .filter(|entry| entry.has_place)
                .map_or(&mut self.other, |entry| &mut entry.total);
            *total = total.plus(&gain);
        }
    }

    fn assign_places(&mut self) {
        let claim = |entry: &Entry<A>| entry.weight * if entry.has_place { TAKEOVER } else { 1.0 };
        let mut ranked: Vec<_> = self.entries.drain().collect();
        ranked.sort_by(|(_, a), (_, b)| claim(b).total_cmp(&claim(a)));
        ranked.truncate(MAX_CANDIDATES);
        for (rank, (_, entry)) in ranked.iter_mut().enumerate() {
            entry.has_place = rank < PLACES;
        }
        self.entries.extend(ranked);
    }

    /// The names that have a place, in order, and `other`.
    pub fn rows(&self) -> Vec<(&str, A)> {
        let mut rows: Vec<_> = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.has_place)
            .map(|(name, entry)| (name.as_str(), entry.total))
            .collect();
        rows.sort_by_key(|(name, _)| *name);
        rows.push((OTHER, self.other.plus(&self.overflow)));
        rows
    }
}

#[cfg(test)]
mod tests {
    use tracer_common::Usage;

    use super::*;

    const TABLE_ENTRIES: usize = 32;
    type Ranking = super::Ranking<Usage, TABLE_ENTRIES>;
    const SECOND: u64 = 1_000_000_000;

    fn waited(name: &str, waits: u64) -> (Option<String>, Usage) {
        (Some(name.into()), Usage { waits, ..Usage::default() })
    }

    #[test]
    fn a_flood_of_names_is_capped_and_the_busiest_keeps_its_own() {
        let mut ranking = Ranking::default();
        let mut before: HashMap<String, u64> = HashMap::new();
        for second in 1..=100 {
            let flood = (0..1000).map(|number| waited(&format!("{second}x{number}"), 1));
            ranking.add(
                second * SECOND,
                flood.chain((second > 10).then(|| waited("late", 50))),
                Usage::default(),
            );
            let rows: HashMap<_, _> = ranking
                .rows()
                .into_iter()
                .map(|(name, usage)| (name.to_owned(), usage.waits))
                .collect();
            assert_eq!(rows.len(), TABLE_ENTRIES + 1);
            assert!(
                rows.iter()
                    .all(|(name, waits)| before.get(name).is_none_or(|before| waits >= before))
            );
            before = rows;
        }
        assert_eq!(before["late"], 90 * 50);
        assert!(ranking.entries.len() <= MAX_CANDIDATES);
    }

    #[test]
    fn a_name_that_regains_its_place_goes_on_from_where_it_was() {
        let mut ranking = Ranking::default();
        let own = |ranking: &Ranking| {
            Some(ranking.rows().iter().find(|(name, _)| *name == "job")?.1.waits)
        };
        ranking.add(SECOND, [waited("job", 1000)].into_iter(), Usage::default());
        let rivals = (0..TABLE_ENTRIES).map(|number| waited(&format!("rival{number}"), 2100));
        ranking.add(2 * SECOND, rivals, Usage::default());
        assert_eq!(own(&ranking), None);
        ranking.add(600 * SECOND, [waited("job", 100)].into_iter(), Usage::default());
        assert_eq!(own(&ranking), Some(1100));
    }

    #[test]
    fn an_idle_name_expires_and_a_process_called_other_gets_no_second_series() {
        let mut ranking = Ranking::default();
        ranking.add(SECOND, [waited("job", 1), waited("other", 2)].into_iter(), Usage::default());
        assert_eq!(
            ranking.rows().iter().map(|(name, usage)| (*name, usage.waits)).collect::<Vec<_>>(),
            [("job", 1), ("other", 2)]
        );
        ranking.add(SECOND + EXPIRY_NS, std::iter::empty(), Usage::default());
        assert_eq!(ranking.rows().len(), 1);
    }
}
