//! Duplicate address detection for the allocator, which asks before it hands an address out.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::{
    pacer::{Pacer, PendingFrame, Priority},
    probe::{Probe, ProbeKind, Progress},
};
use crate::{
    model::network::LinkIndex,
    placement::{time::Moment, timers::Timers},
};

#[derive(Debug, Default)]
pub struct AddressChecks {
    probes: BTreeMap<IpAddr, Probe>,
    schedule: BTreeSet<(Moment, IpAddr)>,
}

impl AddressChecks {
    pub fn start(&mut self, address: IpAddr, link: LinkIndex, pacer: &mut Pacer, now: Moment) {
        let mut probe = Probe::new(link, ProbeKind::Fresh, now, now);
        probe.request_queued();
        if !self.probes.insert(address, probe).is_some_and(|earlier| earlier.is_in_pacer()) {
            pacer.push(address, PendingFrame::Check, Priority::NewProbe);
        }
    }

    /// Returns the link to send the request on, unless the check has ended meanwhile.
    pub fn send_request(&mut self, address: IpAddr, timers: Timers, now: Moment) -> Option<LinkIndex> {
        let probe = self.probes.get_mut(&address).filter(|probe| probe.is_in_pacer())?;
        self.schedule.insert((probe.request_sent(timers, now), address));
        Some(probe.link)
    }

    /// Returns whether this ends a check.
    pub fn reply_heard(&mut self, address: IpAddr, link: LinkIndex) -> bool {
        self.probes.get(&address).is_some_and(|probe| probe.link == link) && self.probes.remove(&address).is_some()
    }

    pub fn due(&self) -> Option<Moment> {
        self.schedule.first().map(|(due, _)| *due)
    }

    /// Returns the addresses that have turned out to be free.
    pub fn poll(&mut self, pacer: &mut Pacer, now: Moment) -> Vec<IpAddr> {
        let mut free = Vec::new();
        while let Some((_, address)) = self.due().filter(|due| *due <= now).and_then(|_| self.schedule.pop_first()) {
            let Some(probe) = self.probes.get_mut(&address) else { continue };
            // One request fewer than before a bind, because that probe follows.
            match probe.progress(probe.kind.requests(pacer.has_backlog()) - 1, now) {
                Progress::SendRequest => {
                    probe.request_queued();
                    pacer.push(address, PendingFrame::Check, Priority::NewProbe);
                }
                Progress::Silent => free.extend(self.probes.remove(&address).map(|_| address)),
                Progress::Waiting(_) | Progress::Answered(_) => {}
            }
        }
        free
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::placement::fixtures::{LINK, v4};

    #[test]
    fn an_address_is_free_after_three_requests_unless_someone_replies_on_its_link() {
        let (mut checks, mut pacer, timers) =
            (AddressChecks::default(), Pacer::new(5_000), Timers::new(Duration::from_millis(300)));
        [v4(7), v4(8)].into_iter().for_each(|address| checks.start(address, LINK, &mut pacer, Moment::START));
        assert!(!checks.reply_heard(v4(8), LINK + 1) && checks.reply_heard(v4(8), LINK));
        let (mut sent, mut free) = (Vec::new(), Vec::new());
        for now in (0..100).map(|millis| Moment::START + Duration::from_millis(millis)) {
            free.extend(checks.poll(&mut pacer, now));
            while let Some((address, ..)) = pacer.pop(now) {
                sent.extend(checks.send_request(address, timers, now).map(|_| address));
            }
        }
        assert_eq!((sent, free), (vec![v4(7); 3], vec![v4(7)]));
    }
}
