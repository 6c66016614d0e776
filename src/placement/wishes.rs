//! Takes in which addresses are wanted, and which were found in place.

use std::net::IpAddr;

use super::{
    Action, Placement,
    reporting::News,
    slot::{Away, Binding, Hold, Known, Phase, Script, Slot, Wish},
};
use crate::model::{
    Name,
    network::LinkIndex,
    rules::Rules,
    state::{Cause, State},
};

impl Placement {
    pub(super) fn found(&mut self, address: IpAddr, link: LinkIndex, expires: bool) {
        if self.slots.contains_key(&address) {
            return;
        }
        let mut hold = Hold { expires, ..Hold::new(link, 0, Cause::Adopted, Binding::Bound, self.now) };
        hold.play(Script::Claim, self.now);
        self.held += 1;
        self.slots.insert(address, Box::new(Slot::new(Wish::Adopted { link, expires }, Phase::Holding(hold))));
        self.with_slot(address, |_, _| {});
    }

    pub(super) fn wanted(&mut self, address: IpAddr, rules: Result<Rules, State>) {
        let new_links: Vec<Name> = rules
            .iter()
            .flat_map(|rules| &rules.interfaces)
            .filter(|name| !self.pool_links.contains(*name))
            .cloned()
            .collect();
        if !new_links.is_empty() {
            self.pool_links.extend(new_links);
            self.publish_links();
        }
        let wish = rules.map_or_else(Wish::Refused, |rules| Wish::Claimed(self.rules.intern(rules)));
        if self.slots.get(&address).is_some_and(|slot| slot.wish == wish) {
            return;
        }
        if !self.slots.contains_key(&address) {
            let away = Away::new(self.known_from_reports(address, Cause::New), self.now);
            self.slots.insert(address, Box::new(Slot::new(wish.clone(), Phase::Away(away))));
        }
        self.with_slot(address, |this, slot| {
            slot.term = slot.term.max(this.peers.highest_term(address));
            // Our last report did not have it, so we took it after all that is on record.
            if let Phase::Holding(hold @ Hold { term: 0, .. }) = &mut slot.phase {
                hold.term = slot.term.saturating_add(1);
                slot.term = hold.term;
            }
            // What kept it from every node may be gone only now, and the first in rank must get its turn.
            if let Phase::Away(away @ Away { known: Known::Nobody(_), probe: None, .. }) = &mut slot.phase {
                away.known_at = this.now;
            }
            slot.wish = wish;
        });
    }

    pub(super) fn unwanted(&mut self, address: IpAddr) {
        let Some(mut slot) = self.slots.remove(&address) else { return };
        self.step_aside(address, &mut slot);
        if slot.published {
            self.reporting.note(News::Pressing);
        }
        let was_held = slot.status.is_some_and(|status| status.state.is_held());
        self.actions.push_back(Action::Changed { address, status: None, was_held, published: false });
        if self.slots.is_empty() {
            self.liveness.retain(|_| false);
        }
    }
}
