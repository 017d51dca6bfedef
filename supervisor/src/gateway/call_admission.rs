//! Asks the fleet whether a call may go. With the daemon gone, the same engine answers here, for this run alone.

use super::meter::Ended;
use crate::ipc::daemon_client::Liaison;
use crate::lock;
use jiff::Timestamp;
use loopwarden_model::{Directive, Member, RunId, Spend, Trouble, Word};
use loopwarden_policies::Policy;
use loopwarden_policies::fleet::{Effect, Fleet};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// The daemon answers at once, if only to say that the call must wait.
const ANSWERS_WITHIN: Duration = Duration::from_secs(1);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(25);

pub struct Leave {
    run: RunId,
    liaison: Option<Arc<Liaison>>,
    /// With its last word on each call that has not had it yet.
    alone: Mutex<(Fleet, BTreeMap<u64, Option<String>>)>,
}

impl Leave {
    pub fn new(member: Member, policy: Policy, liaison: Option<Arc<Liaison>>) -> Self {
        // A child's calls pass its parent's gateway too, and would wait there for the place that they hold here.
        let (run, liaison, mut fleet) = (member.run.clone(), liaison.filter(|_| !member.is_child), Fleet::default());
        fleet.arrive(member, policy, true);
        Self { run, liaison, alone: Mutex::new((fleet, BTreeMap::new())) }
    }

    /// Returns when the call may go, and meanwhile says why it is held.
    pub async fn ask(&self, call: u64, account: &str, estimate: Spend, mut held: impl FnMut(String)) {
        let word = || Word::WantsCall { call, account: account.to_owned(), estimate };
        if let Some(liaison) = &self.liaison
            && let Some(mut answers) = liaison.ask_about(call, word())
        {
            let mut answer =
                timeout(ANSWERS_WITHIN, answers.recv()).await.inspect_err(|_| liaison.hang_up()).ok().flatten();
            while let Some(obstacle) = answer {
                let Some(reason) = obstacle else { return };
                held(reason);
                answer = answers.recv().await;
            }
        }
        self.hear_alone(Some(word()));
        loop {
            match lock(&self.alone).1.remove(&call) {
                Some(None) => return,
                Some(Some(reason)) => held(reason),
                None => {}
            }
            sleep(ASK_AGAIN_AFTER).await;
            self.hear_alone(None);
        }
    }

    pub fn note_answer(&self, ended: &Ended, trouble: Option<(Trouble, String)>) {
        if let Some((liaison, account)) = self.liaison.as_ref().zip(ended.account.as_deref()) {
            liaison.keep_answer(Some(account), trouble.clone());
        }
        self.tell(Word::CallAnswered { call: ended.call, trouble });
    }

    /// Either may have let the call go, and the other ignores it.
    pub fn tell(&self, word: Word) {
        self.liaison.as_ref().inspect(|liaison| liaison.say(word.clone()));
        self.hear_alone(Some(word));
    }

    fn hear_alone(&self, word: Option<Word>) {
        let ((fleet, answers), now) = (&mut *lock(&self.alone), Timestamp::now());
        let effects = match word {
            Some(word) => {
                if let Word::CallEnded { call, .. } = &word {
                    answers.remove(call);
                }
                fleet.hear(now, &self.run, word)
            }
            None => fleet.advance(now),
        };
        for effect in effects {
            if let Effect::Tell(_, Directive::Call { call, held }) = effect {
                answers.insert(call, held);
            }
        }
    }
}
