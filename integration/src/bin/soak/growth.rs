//! Growth in the memory and the descriptors of one long-lived agent.

use std::fs;

use extip_lab::Agent;

/// Before this many samples, the agent has not met every kind of fault.
const FEWEST: usize = 150;

#[derive(Default)]
pub struct Growth {
    /// Its heap and stacks, in KiB. Pages of the binary come and go with the machine's load.
    memory: Vec<u64>,
    descriptors: Vec<u64>,
}

impl Growth {
    pub fn sample(&mut self, agent: &Agent) {
        if agent.is_running() {
            agent.with_process(|process| {
                self.memory.push(process.memory("RssAnon"));
                let open = fs::read_dir(format!("/proc/{}/fd", process.pid())).expect("its descriptors");
                self.descriptors.push(open.count() as u64);
            });
        }
    }

    /// What has grown.
    pub fn excess(&self) -> impl Iterator<Item = &'static str> + use<> {
        let memory = has_grown(&self.memory, |early| early / 4 + 1024).then_some("memory");
        memory.into_iter().chain(has_grown(&self.descriptors, |_| 2).then_some("descriptors"))
    }

    pub fn latest(&self) -> String {
        let [memory, descriptors] = [&self.memory, &self.descriptors].map(|samples| samples.last().unwrap_or(&0));
        format!("{memory} KiB and {descriptors} descriptors")
    }
}

/// Even the least of the last third is well above the most of the first.
fn has_grown(samples: &[u64], slack: fn(u64) -> u64) -> bool {
    let third = samples.len() / 3;
    let (early, late) = (samples.iter().take(third).max(), samples.iter().rev().take(third).min());
    samples.len() >= FEWEST && early.zip(late).is_some_and(|(early, late)| *late > early + slack(*early))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excess(memory: fn(u64) -> u64, descriptors: fn(u64) -> u64) -> Vec<&'static str> {
        Growth { memory: (0..900).map(memory).collect(), descriptors: (0..900).map(descriptors).collect() }
            .excess()
            .collect()
    }

    #[test]
    fn a_steady_climb_is_growth_and_a_spike_is_not() {
        assert_eq!(excess(|at| 4000 + at * 10, |_| 20), ["memory"]);
        assert_eq!(excess(|_| 4000, |at| 20 + at / 60), ["descriptors"]);
        assert!(excess(|at| if at == 899 { 90_000 } else { 4000 }, |at| 20 + at % 7).is_empty());
    }
}
