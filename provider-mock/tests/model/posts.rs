//! Every kind of post, entered in the ledger with what must come of it.

use dat_core::{Access, Buffer, DtoStatus, EpState, Error, Op, PostFlags, Refused, RemoteMemory, Work};

use crate::ledger::{Message, Post, pattern};
use crate::world::{LARGE, SMALL, Site, World};

/// A full queue of either kind, and a state that takes no request, refuse a post. Nothing else may.
fn check_refusal(why: &Error, state: EpState) {
    let takes_requests = matches!(state, EpState::Connected | EpState::Disconnected);
    match why {
        Error::QueueFull { .. } | Error::EventQueueFull { .. } => {}
        // A post first acts on the reports that are waiting, so the state that it names is the one that counts.
        Error::WrongState { state: named, .. } => assert!(!takes_requests || *named == EpState::Disconnected),
        _ => panic!("a post was refused: {why}"),
    }
}

fn was_posted(result: Result<(), Refused>, post: &Post, state: EpState) -> bool {
    let Err(refused) = result else { return true };
    assert_eq!(refused.buffers.len(), post.buffers);
    check_refusal(&refused.why, state);
    false
}

impl World {
    /// Mostly a connected endpoint, and now and then one in any state.
    fn site_to_post_on(&mut self) -> Option<Site> {
        let any = self.chance.u8(..8) == 0;
        self.any_site(|state| any || state == EpState::Connected)
    }

    fn next_cookie(&mut self) -> u64 {
        self.cookies += 1;
        self.cookies
    }

    fn blunder(&mut self) -> bool {
        let blunders = self.blunders != u32::MAX && self.chance.u32(..self.blunders) == 0;
        self.ledger.breakable |= blunders;
        blunders
    }

    pub fn post_receives(&mut self) {
        let Some(site) = self.site_to_post_on() else { return };
        (0..self.chance.u32(1..6)).for_each(|_| self.post_receive(&site));
    }

    pub fn post_receive(&mut self, site: &Site) {
        let (cookie, short, state) = (self.next_cookie(), self.blunder(), site.endpoint.state());
        let host = &self.hosts[site.host];
        let mut buffers: Vec<_> = (0..self.chance.u32(..3)).filter_map(|_| host.small.take()).collect();
        if !short {
            let Some(large) = host.large.take() else { return };
            buffers.insert(self.chance.usize(..=buffers.len()), large);
        }
        let mut post = Post::new(cookie, Op::Receive, buffers.iter().map(Buffer::capacity).sum(), buffers.len());
        post.late = state == EpState::Disconnected;
        if site.shares_receives {
            if was_posted(host.shared.post_recv(buffers, cookie), &post, state) {
                self.note(format!("host {} posts shared receive {cookie}", site.host));
                self.ledger.shared_receives.insert(cookie, post);
            }
        } else if was_posted(site.endpoint.post_recv(buffers, cookie), &post, state) {
            self.note(format!("s{} posts receive {cookie} of {}", site.session(), post.len));
            self.ledger.sessions[site.session()].receives.posts.push_back(post);
        }
    }

    pub fn post_requests(&mut self) {
        let Some(site) = self.site_to_post_on() else { return };
        let most = if self.chance.u8(..20) == 0 { 64 } else { 4 };
        for _ in 0..self.chance.u32(1..=most) {
            let flags =
                [PostFlags::SUPPRESS, PostFlags::FENCE].into_iter().filter(|_| self.chance.u8(..4) == 0).collect();
            if self.ledger.sessions[site.session()].datagram {
                self.post_datagram(&site, flags);
            } else if self.chance.u8(..16) == 0 {
                self.bind(&site, flags);
            } else {
                self.post_request(&site, flags);
            }
            self.read_reports();
        }
    }

    /// Spreads `bytes` over buffers.
    fn gather(&mut self, site: &Site, mut bytes: &[u8]) -> Option<Vec<Buffer>> {
        let (host, mut buffers) = (&self.hosts[site.host], Vec::new());
        for _ in 0..self.chance.u32(..3) {
            let (part, rest) = bytes.split_at(self.chance.usize(..=SMALL.min(bytes.len())));
            buffers.push(host.small.take()?);
            buffers.last_mut()?.assign(part).unwrap();
            bytes = rest;
        }
        if !bytes.is_empty() {
            buffers.push(host.large.take()?);
            buffers.last_mut()?.assign(bytes).unwrap();
        }
        Some(buffers)
    }

    fn post_datagram(&mut self, site: &Site, flags: PostFlags) -> Option<()> {
        let peer = *self.chance.choice(&self.ledger.sessions[site.session()].datagram_peers)?;
        let cookie = self.next_cookie();
        let bytes = [&cookie.to_le_bytes()[..], &pattern(cookie, self.chance.usize(..LARGE - 100))].concat();
        let buffers = self.gather(site, &bytes)?;
        self.ledger.datagrams.insert(cookie, bytes.len());
        self.submit(
            site,
            Work::SendTo(peer),
            Post::new(cookie, Op::DatagramSend, bytes.len(), buffers.len()),
            buffers,
            flags,
        )
    }

    fn bind(&mut self, site: &Site, flags: PostFlags) {
        let (cookie, state) = (self.next_cookie(), site.endpoint.state());
        let session = &mut self.ledger.sessions[site.session()];
        // While the peer may be using the session's window, a second one is bound and freed at once.
        let window = self.hosts[site.host].zone.create_window().unwrap();
        let binding = session.area.as_ref().unwrap().binding(0, LARGE, Access::all()).unwrap();
        match site.endpoint.bind(&window, &binding, cookie, flags) {
            Err(Error::Freed(_)) if session.revoked.is_some() => return,
            Err(why) => return check_refusal(&why, state),
            Ok(remote) if session.window.is_none() && remote.key != 0 => {
                (session.window, session.granted) = (Some(window), Some(remote));
            }
            Ok(_) => {}
        }
        let suppressed = flags.contains(PostFlags::SUPPRESS);
        session.requests.posts.push_back(Post { suppressed, ..Post::new(cookie, Op::Bind, 0, 0) });
        self.note(format!("s{} posts {cookie} Bind {flags:?}", site.session()));
    }

    fn post_request(&mut self, site: &Site, mut flags: PostFlags) -> Option<()> {
        let (cookie, blunders) = (self.next_cookie(), self.blunder());
        let own = &self.ledger.sessions[site.session()];
        // With no peer the request is refused or flushed, so any memory will do.
        let peer = own.peer.unwrap_or(site.session());
        let is_reading = own.requests.posts.iter().any(|post| post.fetches.is_some());
        let (target, chance) = (&self.ledger.sessions[peer], &mut self.chance);
        let longest = [0, 8, SMALL, 400, LARGE][chance.usize(..5)];
        let (kind, len) = (chance.u8(..10), chance.usize(..=longest));
        let (len, offset) = if kind >= 8 { (8, 8 * chance.usize(..2)) } else { (len, chance.usize(..=LARGE - len)) };
        let mut remote = target.granted.filter(|_| chance.bool()).unwrap_or(target.area.as_ref()?.remote());
        let mut doomed = None;
        if blunders && len > 0 && kind >= 4 && chance.bool() {
            remote = if chance.bool() { RemoteMemory { key: !remote.key, ..remote } } else { remote.at(LARGE as u64) };
            doomed = Some(DtoStatus::RemoteAccess);
        }
        let (remote, old) = (remote.at(offset as u64), target.shadow[offset..offset + len].to_vec());
        let word = old.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));
        let (work, stored) = match (kind, target.granted) {
            (0, Some(window)) => (Work::SendWithInvalidate(window.key), None),
            (0..4, _) => (Work::Send, None),
            (4, _) => (Work::Write(remote), Some(pattern(cookie, len))),
            (5, _) => (Work::WriteWithImmediate(remote, cookie as u32), Some(pattern(cookie, len))),
            (6 | 7, _) => (Work::Read(remote), None),
            (8, _) => (Work::FetchAdd(remote, cookie), Some(word.wrapping_add(cookie).to_ne_bytes().to_vec())),
            _ => {
                let expected = word ^ chance.u64(..2);
                let stored = (expected == word).then(|| cookie.to_ne_bytes().to_vec());
                (Work::CompareSwap { at: remote, expected, new: cookie }, stored)
            }
        };
        let (immediate, invalidates) = match work {
            Work::WriteWithImmediate(_, value) => (Some(value), None),
            Work::SendWithInvalidate(key) => (None, Some(key)),
            _ => (None, None),
        };
        // As on a card, only a fence keeps a request from changing what an earlier read finds.
        if is_reading && (stored.is_some() || invalidates.is_some()) {
            flags |= PostFlags::FENCE;
        }

        let (bytes, host) = (pattern(cookie, len), &self.hosts[site.host]);
        let foreign = blunders && doomed.is_none() && (1..=SMALL).contains(&len);
        let buffers = if foreign || kind >= 8 {
            let mut buffer = if foreign { &host.foreign } else { &host.small }.take()?;
            buffer.assign(&bytes).unwrap();
            vec![buffer]
        } else {
            self.gather(site, &bytes)?
        };
        let takes_receive = kind < 4 || immediate.is_some();
        let post = Post {
            doomed: doomed.or(foreign.then_some(DtoStatus::LocalProtection)),
            fetches: (kind >= 6).then_some(old),
            message: takes_receive.then_some(self.ledger.sessions[site.session()].messages.len()),
            ..Post::new(cookie, work.op(), len, buffers.len())
        };
        self.submit(site, work, post, buffers, flags)?;

        if takes_receive {
            self.ledger.sessions[site.session()].messages.push(Message { cookie, len, immediate, invalidates });
        }
        let peer = self.ledger.sessions[site.session()].peer?;
        let target = &mut self.ledger.sessions[peer];
        stored.inspect(|stored| target.shadow[offset..offset + len].copy_from_slice(stored));
        target.granted.take_if(|_| invalidates.is_some());
        Some(())
    }

    fn submit(
        &mut self,
        site: &Site,
        work: Work,
        mut post: Post,
        buffers: Vec<Buffer>,
        flags: PostFlags,
    ) -> Option<()> {
        let state = site.endpoint.state();
        was_posted(site.endpoint.post(work, buffers, post.cookie, flags), &post, state).then_some(())?;
        (post.suppressed, post.late) = (flags.contains(PostFlags::SUPPRESS), state == EpState::Disconnected);
        let Post { cookie, op, len, doomed, .. } = post;
        self.note(format!("s{} posts {cookie} {op:?} of {len} {flags:?}, doomed {doomed:?}", site.session()));
        self.ledger.sessions[site.session()].requests.posts.push_back(post);
        Some(())
    }
}
