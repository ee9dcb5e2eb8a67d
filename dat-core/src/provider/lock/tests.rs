use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::thread;

use super::*;

/// Takes the lock until this thread has its favour, on systems that can give that.
fn earn_favour<T>(lock: &Lock<T>) -> bool {
    prepare();
    (0..HIGHEST_PRICE).for_each(|_| drop(lock.lock_biased()));
    let favoured = lock.door.enter_by_favour().map(Seat::leave).is_some();
    assert_eq!(favoured, system::can_fence_all_threads());
    favoured
}

#[test]
fn the_favour_follows_the_thread_that_does_the_work() {
    let lock = Lock::new(());
    prepare();
    (0..HIGHEST_PRICE).for_each(|_| drop(lock.lock()));
    assert!(lock.door.enter_by_favour().is_none());
    for _ in 0..3 {
        earn_favour(&lock);
        thread::scope(|scope| scope.spawn(|| earn_favour(&lock)).join().unwrap());
        assert!(lock.door.enter_by_favour().is_none());
    }
}

#[test]
fn a_held_lock_lets_nobody_in_not_even_its_holder() {
    let (lock, released) = (Lock::new(()), AtomicBool::new(false));
    earn_favour(&lock);
    thread::scope(|scope| {
        let guard = lock.lock();
        assert!(lock.door.enter_by_favour().is_none() && lock.try_lock().is_none());
        let other = scope.spawn(|| (lock.lock(), released.load(SeqCst)).1);
        thread::sleep(Duration::from_millis(20));
        released.store(true, SeqCst);
        drop(guard);
        assert!(other.join().unwrap());
    });
}

/// Without the kernel's barrier, this loses updates on any machine with two cores.
#[test]
fn a_thread_that_cuts_in_on_the_favourite_loses_no_update() {
    prepare();
    let locks: Vec<_> = (0..3000).map(|_| Lock::new(0u32)).collect();
    let (current, add) = (AtomicUsize::new(0), |mut guard: LockGuard<'_, u32>| *guard = black_box(*guard) + 1);
    let mut turns = vec![0; locks.len()];
    let favourite = AtomicUsize::new(usize::MAX);
    thread::scope(|scope| {
        scope.spawn(|| {
            while let index = current.load(Relaxed)
                && let Some(lock) = locks.get(index)
            {
                add(lock.lock_biased());
                turns[index] += 1;
                // This store misses the cache, and so holds back the next mark.
                favourite.store(if turns[index] > FIRST_PRICE { index } else { usize::MAX }, Relaxed);
            }
        });
        for (index, lock) in locks.iter().enumerate() {
            let start = Instant::now();
            while favourite.load(Relaxed) != index && start.elapsed() < Duration::from_micros(200) {}
            add(lock.lock());
            current.store(index + 1, Relaxed);
        }
    });
    assert!(locks.iter().zip(turns).all(|(lock, turns)| *lock.lock() == turns + 1));
}

#[test]
fn two_threads_take_turns_through_a_monitor() {
    let turns = Monitor::new(0u32);
    let play = |side| {
        for round in 0..2000 {
            if round % 100 == 0 {
                (0..HIGHEST_PRICE).for_each(|_| drop(turns.lock_biased()));
            }
            let mut turn = turns.lock();
            while *turn % 2 != side {
                turn = turns.sleep(turn, None);
            }
            *turn += 1;
            if side == 0 { turns.wake_one() } else { turns.wake_all() }
        }
    };
    prepare();
    thread::scope(|scope| [0, 1].into_iter().for_each(|side| drop(scope.spawn(move || play(side)))));
    assert_eq!(*turns.sleep(turns.lock(), Some(Instant::now())), 4000);
}
