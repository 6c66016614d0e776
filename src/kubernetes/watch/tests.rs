//! The list-then-watch loop against a fake server, for what depends on the clock.

use std::{io, time::Duration};

use tokio::{
    sync::mpsc::{self, Receiver, UnboundedReceiver},
    time::{Instant, sleep},
};

use super::*;
use crate::kubernetes::{
    client::{
        Api,
        fake::{Call, Rest},
    },
    store::{Kind, Update},
};

const EMPTY_LIST: &str = r#"{"metadata": {"resourceVersion": "7"}, "items": []}"#;

#[tokio::test(start_paused = true)]
async fn a_watch_that_goes_silent_is_replaced_within_a_minute() {
    let (mut calls, _updates) = following();
    for _ in 0..8 {
        calls.recv().await.unwrap().answer(503, "an outage, which lengthens the pauses");
    }
    let (_silent, began) = (watching(&mut calls).await, Instant::now());

    let next = calls.recv().await.unwrap();

    assert!(next.uri.ends_with("resourceVersion=7"), "{}", next.uri);
    assert!((45..56).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_quiet_watch_that_a_proxy_cuts_is_no_failure() {
    let (mut calls, _updates) = following();
    let watch = watching(&mut calls).await;
    sleep(Duration::from_secs(30)).await;

    let cut = Instant::now();
    watch.send(Err(io::ErrorKind::ConnectionReset.into())).unwrap();

    assert!(calls.recv().await.unwrap().uri.ends_with("resourceVersion=7"));
    assert_eq!(cut.elapsed(), Duration::ZERO, "it backed off");
}

#[tokio::test(start_paused = true)]
async fn connections_that_time_out_are_retried_after_growing_pauses() {
    let (mut calls, _updates) = following();
    drop(watching(&mut calls).await);

    let (mut unanswered, mut pauses) = (calls.recv().await.unwrap(), Vec::new());
    for _ in 0..8 {
        sleep(Duration::from_secs(5)).await;
        drop(unanswered);
        let failed = Instant::now();
        unanswered = calls.recv().await.unwrap();
        pauses.push(failed.elapsed());
    }

    assert!(pauses[0] < Duration::from_secs(1) && pauses[7] >= Duration::from_secs(5), "{pauses:?}");
}

#[tokio::test(start_paused = true)]
async fn a_kind_is_given_up_on_at_the_second_refusal_and_not_the_first() {
    let (mut calls, mut updates) = following();
    calls.recv().await.unwrap().answer(403, "the roles are not read yet");
    let second = calls.recv().await.unwrap();
    assert!(updates.is_empty());

    second.answer(403, "forbidden");

    assert!(matches!(updates.recv().await, Some(Update::Unavailable(Kind::Nodes))));
}

#[tokio::test(start_paused = true)]
async fn a_watch_is_replaced_by_a_list_only_if_its_audit_disagrees() {
    const ADDED: &str = "{\"type\": \"ADDED\", \"object\": {\"metadata\": {\"resourceVersion\": \"8\"}}}\n";
    const BOOKMARK: &str = "{\"type\": \"BOOKMARK\", \"object\": {\"metadata\": {\"resourceVersion\": \"20\"}}}\n";
    const ONE_AT_9: &str = r#"{"metadata": {"resourceVersion": "9"}, "items": [{}]}"#;
    for (audit, event, lists) in [
        (EMPTY_LIST, "", false),
        (EMPTY_LIST, ADDED, false),
        (ONE_AT_9, ADDED, false),
        (r#"{"metadata": {"resourceVersion": "9", "continue": "uncounted"}, "items": [{}]}"#, "", false),
        (r#"{"metadata": {"resourceVersion": "6"}, "items": []}"#, "", true),
        (ONE_AT_9, "", true),
        (ONE_AT_9, BOOKMARK, true),
    ] {
        let (mut calls, _updates) = following();
        drop(watching(&mut calls).await);
        let watch = calls.recv().await.unwrap().answer(200, "");
        calls.recv().await.unwrap().answer(200, audit);
        sleep(Duration::from_secs(1)).await;
        let _ = watch.send(Ok(event.into()));

        let next = calls.recv().await.unwrap().uri;

        assert_eq!(!next.contains("watch=true"), lists, "after {audit} and {event}: {next}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_a_restore_has_undone_is_not_taken_from_the_servers_cache() {
    const RESTORED: &str = r#"{"metadata": {"resourceVersion": "3"}, "items": []}"#;
    const LOST: &str =
        "{\"type\": \"ADDED\", \"object\": {\"metadata\": {\"name\": \"n1\", \"resourceVersion\": \"6\"}}}\n";
    let (mut calls, mut updates) = following();
    drop(watching(&mut calls).await);
    let _silent = calls.recv().await.unwrap().answer(200, "");
    for _audit_then_list in 0..2 {
        calls.recv().await.unwrap().answer(200, RESTORED);
    }

    let (_replaying, began) = (calls.recv().await.unwrap().answer(200, LOST), Instant::now());
    calls.recv().await.unwrap().answer(200, RESTORED);

    assert!(!calls.recv().await.unwrap().uri.contains("watch=true"));
    assert!(began.elapsed() > Duration::from_secs(25), "lists should be far apart");
    while let Ok(update) = updates.try_recv() {
        assert!(!matches!(update, Update::Object(_)), "{update:?}");
    }
}

fn following() -> (UnboundedReceiver<Call>, Receiver<Update>) {
    let ((api, calls), (sender, updates)) = (Api::fake(), mpsc::channel(16));
    tokio::spawn(follow(api, Source::new(Kind::Nodes, "extip", &Filter::default()), sender));
    (calls, updates)
}

async fn watching(calls: &mut UnboundedReceiver<Call>) -> Rest {
    calls.recv().await.unwrap().answer(200, EMPTY_LIST);
    calls.recv().await.unwrap().answer(200, "")
}
