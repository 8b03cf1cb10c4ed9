//! The newcomer's side of growing a job: it knocks until it is in, is turned away, or time is up.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use c10d_bootstrap::launch::{Desk, Method};
use c10d_bootstrap::lobby::{Answer, Knock, Lobby};
use c10d_core::call::Op;
use c10d_core::failure::Cause;
use c10d_core::{Error, Membership, ProcessGroup, Result};
use c10d_sys::countdown::Countdown;
use c10d_sys::secret::Secret;
use c10d_sys::wait_notice::WaitNotice;

use super::invitation::{Equipment, Invitation, Trial};
use super::{JobStore, Member};
use crate::settings::Settings;
use crate::{backends, start};

/// How often a waiting newcomer looks whether its knock is still there, and the job still open.
const POLL: Duration = Duration::from_millis(250);
/// How long it tries one address of the store before it asks its launcher for a better one.
const VISIT_LIMIT: Duration = Duration::from_secs(1);
/// After this many invitations that ran out of time it gives up, since each holds the job up.
const TIMEOUTS_ALLOWED: usize = 3;

/// Why a knock has led to nothing, though another may.
enum Setback {
    Retry(String),
    TimedOut(Error),
    Final(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match error {
            Error::Unavailable { message, .. } => Self::Retry(message),
            error => Self::Final(error),
        }
    }
}

struct Newcomer {
    settings: Settings,
    desk: Option<Desk>,
    countdown: Countdown,
    notice: WaitNotice,
    /// What has gone wrong most recently.
    problem: String,
}

/// `take_over` is the counterpart of the members' `hand_over`, and may run more than once.
pub(crate) fn join(
    mut settings: Settings,
    mut take_over: impl FnMut(&ProcessGroup, usize) -> Result<()>,
) -> Result<ProcessGroup> {
    let desk = Desk::from_environment()?;
    settings.ticket = desk.as_ref().map(|desk| desk.ticket);
    let mut newcomer = Newcomer {
        countdown: Countdown::start(settings.timeout),
        settings,
        desk,
        notice: WaitNotice::start(),
        problem: String::new(),
    };
    let mut timeouts = 0;
    loop {
        newcomer.problem = match newcomer.try_once(&mut take_over) {
            Ok(group) => return Ok(group),
            Err(Setback::Retry(problem)) => problem,
            Err(Setback::TimedOut(error)) if timeouts + 1 < TIMEOUTS_ALLOWED => {
                timeouts += 1;
                error.to_string()
            }
            Err(Setback::TimedOut(error) | Setback::Final(error)) => return Err(error),
        };
        if newcomer.countdown.is_over() {
            let Newcomer { settings: Settings { timeout, .. }, problem, .. } = newcomer;
            let message = format!("join timed out after {timeout:?}: {problem}");
            return Err(Error::timeout(Vec::new(), message));
        }
        newcomer.tick();
        thread::sleep(POLL / 25);
    }
}

impl Newcomer {
    fn tick(&mut self) {
        self.notice.tick(|| format!("the job to let this process in: {}", self.problem));
    }

    fn method(&self) -> Method {
        match (&self.settings.method, &self.desk) {
            (Method::Tcp(master), Some(desk)) => {
                Method::Tcp(desk.redirect(master).unwrap_or(master.clone()))
            }
            (method, _) => method.clone(),
        }
    }

    fn try_once(
        &mut self,
        take_over: impl FnOnce(&ProcessGroup, usize) -> Result<()>,
    ) -> Result<ProcessGroup, Setback> {
        let driver = backends::driver(&self.settings).map_err(Setback::Final)?;
        let (method, mut launch) = (self.method(), self.settings.launch.clone());
        let limit = VISIT_LIMIT.min(self.countdown.left());
        let client = method.visit(&mut launch, &self.settings.store_options(), limit)?;
        let store = JobStore { client, method, launch };
        let ips = store.listening_addresses(&self.settings, store.launch.one_host)?;
        let (record, listeners) = start::own_record(&self.settings, &*driver, &ips)?;

        let nonce = start::nonce()?;
        let lobby = Lobby(&*store.client);
        let knock = Knock::new(nonce, &record, &Secret::new(&self.settings.secret.0));
        let answer = self.await_answer(&store, &knock, record.addresses[0]);
        // If that fails, a porter does it.
        let _ = lobby.remove(nonce);
        let invitation = match answer? {
            Answer::Invitation(bytes) => postcard::from_bytes::<Invitation>(&bytes).ok(),
            Answer::Refusal(reason) => {
                let message = format!("join: the job has turned this process away: {reason}");
                return Err(Error::config(message).into());
            }
        };
        let place = invitation.as_ref().and_then(|it| it.nonces.iter().position(|&it| it == nonce));
        let Some((invitation, place)) = invitation.zip(place) else {
            return Err(Error::config("join: the job's invitation is damaged").into());
        };

        let members = invitation.members();
        let desk = Desk::from_environment()?;
        let member = Member::new(self.settings.clone(), invitation.lineage, Some(store), desk);
        member.light_beacon(&listeners)?;
        let equipment = Equipment { driver, listeners };
        let trial =
            invitation.take_up(&member, self.settings.clone(), members + place, equipment, None);
        let setback = |error: Error, is_survivable: bool| match error {
            Error::Timeout { .. } => Setback::TimedOut(error),
            Error::PeerLost { message, .. } => Setback::Retry(message),
            // The members are shrinking already, or another newcomer did not fit.
            Error::Aborted { rank, message, .. }
                if is_survivable || (rank >= members && rank != members + place) =>
            {
                Setback::Retry(message)
            }
            error => Setback::Final(error),
        };
        let Trial { group, generation, .. } = trial.map_err(|error| setback(error, false))?;
        // The first call ends the trial, and the second shows that the members have gone on here.
        let confirm = |()| (0..2).try_for_each(|_| group.highest(Op::Admit, 0).map(drop));
        let tried = take_over(&group, members).and_then(confirm);
        tried.map_err(|error| setback(error, group.failure().is_some_and(Cause::is_survivable)))?;
        generation.note(&group);
        Ok(group)
    }

    fn await_answer(
        &mut self,
        store: &JobStore,
        knock: &Knock,
        address: SocketAddr,
    ) -> Result<Answer, Setback> {
        let lobby = Lobby(&*store.client);
        let check_open = || match lobby.is_closed()? {
            true => Err(Error::excluded("join: the job has finished, and takes no more ranks")),
            false => Ok(()),
        };
        check_open()?;
        lobby.knock(knock)?;
        loop {
            if let Some(answer) =
                lobby.await_answer(knock.nonce, POLL.min(self.countdown.left()))?
            {
                return Ok(answer);
            }
            check_open()?;
            if lobby.knocks()?.iter().all(|listed| listed.nonce != knock.nonce) {
                return Err(Setback::Retry(format!(
                    "the job cannot connect to it at {address}; check the network, and C10D_SOCKET_IFNAME"
                )));
            }
            if self.problem.is_empty() || !self.countdown.is_over() {
                self.problem = "nobody has answered; check that the job is running and calls `step` or `admit`, with the same store and job id".into();
            }
            let has_moved = matches!((&self.method(), &store.method), (Method::Tcp(now), Method::Tcp(then)) if now != then);
            if has_moved || self.countdown.is_over() {
                return Err(Setback::Retry(self.problem.clone()));
            }
            self.tick();
        }
    }
}
