//! The table of transitions in docs/failover.md, row by row.

use std::{sync::Arc, time::Duration};

use super::{AddressState, Desired, Effect, Input, Sender, concerns, handle, review, state::Ownership};
use crate::{
    model::{frame::Claim, mac::Mac, report::Status, state::State},
    placement::{
        Action, Config, Mode,
        context::Context,
        fixtures::{ADDRESS, LINK, OWN_MAC, PEER_MAC, link, network, peer_report},
        layer2::PendingFrame,
    },
};

const FOREIGN_HOST: Sender = Sender { mac: Mac([2, 0, 0, 0, 0, 9]), peer: None };

struct Case {
    address: AddressState,
    context: Context,
    /// The states that it has gone through, and what it has asked of the kernel.
    history: Vec<&'static str>,
}

impl Case {
    fn new() -> Case {
        let mut context = Context::new(Config::for_tests(Mode::OneNode));
        context.local.set_network(network(link(OWN_MAC, 3)), context.now);
        let address = AddressState::new(ADDRESS, Desired::Wanted(Arc::default()), &context);
        Case { address, context, history: vec!["Standby"] }
    }

    fn active() -> Case {
        let mut case = Case::new();
        case.wait().tell(Input::Bound).history.clear();
        case
    }

    fn peer(&mut self, status: Option<Status>) -> Sender {
        let peer = self.context.membership.set_report(&"n2".into(), peer_report(status), self.context.now).peer;
        Sender { mac: PEER_MAC, peer: Some(peer) }
    }

    fn tell(&mut self, input: Input) -> &mut Case {
        let effects = handle(ADDRESS, &mut self.address, input, &self.context);
        self.note(effects);
        self.review()
    }

    fn review(&mut self) -> &mut Case {
        let (_, effects) = review(ADDRESS, &mut self.address, &self.context);
        self.note(effects);
        self
    }

    fn wait(&mut self) -> &mut Case {
        for _ in 0..100 {
            self.context.now = self.context.now + Duration::from_millis(1);
            self.review();
        }
        self
    }

    fn note(&mut self, effects: Vec<Effect>) {
        let state = match self.address.ownership {
            Ownership::Standby(_) => "Standby",
            Ownership::Probing(..) => "Probing",
            Ownership::Binding { .. } => "Binding",
            Ownership::Restoring { .. } => "Restoring",
            Ownership::Degraded { .. } => "Degraded",
            Ownership::Active { .. } => "Active",
        };
        if self.history.iter().rfind(|entry| !entry.ends_with("bind")) != Some(&state) {
            self.history.push(state);
        }
        for effect in effects {
            match effect {
                Effect::Act(Action::Bind { .. }) => self.history.push("bind"),
                Effect::Act(Action::Unbind(_)) => self.history.push("unbind"),
                Effect::Queue(PendingFrame::Probe, _) => {
                    _ = handle(ADDRESS, &mut self.address, Input::ProbeSent, &self.context)
                }
                Effect::Queue(PendingFrame::Query, _)
                    if concerns(ADDRESS, &self.address, &Input::QuerySent, &self.context) =>
                {
                    _ = handle(ADDRESS, &mut self.address, Input::QuerySent, &self.context)
                }
                _ => {}
            }
        }
    }
}

#[test]
fn a_free_address_is_probed_for_and_bound_even_if_the_kernel_refuses_at_first() {
    let mut case = Case::new();
    case.wait().tell(Input::BindFailed("no memory".into())).tell(Input::Bound);
    assert_eq!(case.history, ["Standby", "Probing", "Binding", "bind", "Degraded", "Active"]);
}

#[test]
fn a_reply_ends_a_probe_but_moves_no_address_that_is_held() {
    let in_use = Input::InUse { link: LINK, sender: FOREIGN_HOST, is_reply_to_us: false };
    assert_eq!(Case::new().review().tell(in_use.clone()).wait().history, ["Standby", "Probing", "Standby"]);
    assert_eq!(Case::active().tell(in_use).wait().history, ["Active"]);
}

#[test]
fn a_late_reply_to_our_probe_takes_back_a_new_address_but_not_one_that_has_been_confirmed() {
    let late_reply = Input::InUse { link: LINK, sender: FOREIGN_HOST, is_reply_to_us: true };
    for (tenths_of_a_second, history) in [(45, &["Active", "Standby", "unbind"][..]), (55, &["Active"])] {
        let mut case = Case::active();
        (0..tenths_of_a_second).for_each(|_| _ = case.wait());
        assert_eq!(case.tell(late_reply.clone()).history, history);
    }
}

#[test]
fn a_lost_address_is_probed_for_and_restored_under_its_old_term() {
    let mut case = Case::active();
    case.tell(Input::Lost).wait().tell(Input::Bound);
    assert_eq!(case.history, ["Standby", "Probing", "Restoring", "bind", "Active"]);
    assert_eq!(case.address.own_term(), 1);
}

#[test]
fn an_offer_is_accepted_without_a_probe() {
    let mut case = Case::new();
    let sender = case.peer(Some(Status { detail: Some("n1".into()), ..Status::of(State::Offered) }));
    case.tell(Input::Reported { peer: sender.peer.unwrap(), held_under: None });
    assert_eq!((&case.history[..], case.address.own_term()), (&["Standby", "Binding", "bind"][..], 2));
}

#[test]
fn a_holder_yields_to_a_later_term_unless_its_claimant_was_cut_off() {
    for (cut_off, history, term) in [(false, &["Standby", "unbind"][..], 0), (true, &["Active"], 6)] {
        let mut case = Case::active();
        let sender = case.peer(None);
        case.tell(Input::Claimed { link: LINK, sender, claim: Claim { term: 5, cut_off }, is_query: false });
        assert_eq!((&case.history[..], case.address.own_term()), (history, term));
    }
}

#[test]
fn a_refused_address_is_released() {
    let mut case = Case::active();
    case.tell(Input::Desired(Desired::Refused(State::Gateway)));
    assert_eq!(case.history, ["Active", "Standby", "unbind"]);
}
