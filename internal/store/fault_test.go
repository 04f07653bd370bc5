package store

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func TestASecondOpenerIsRefused(t *testing.T) {
	t.Parallel()
	r := newRig(t, "q")
	if _, err := (Options{}).Open(r.dir); !errors.Is(err, ErrInUse) || !strings.Contains(err.Error(), r.dir) {
		t.Errorf("got %v", err)
	}
	r.check(r.publish(numbered(toQueue("q", 1), 0, 1)))
}

func TestALaterFormatIsRefused(t *testing.T) {
	r := newRig(t)
	r.check(r.store.update(func(tx *bolt.Tx) error { return tx.Bucket([]byte(formatBucket)).Put([]byte(versionKey), []byte("2")) }))
	r.stop()
	if _, err := (Options{}).Open(r.dir); !errors.Is(err, ErrVersion) {
		t.Errorf("got %v", err)
	}
}

// damageRuns seeds each run of -count differently.
var damageRuns atomic.Int32

// Damage must be reported, unless it is to free space and all is still there.
func TestDamageIsReportedOrHarmless(t *testing.T) {
	t.Parallel()
	const count = 80
	r := newRig(t, "q")
	for i := 0; i < count; i += 2 {
		r.check(r.publish(numbered(toQueue("q", []int{300, 300, 300, 3000}[i/2%4]), i, 2)))
	}
	page, used := r.store.db.Info().PageSize, 0
	r.check(r.store.view(func(tx *bolt.Tx) error { used = int(tx.Size()); return nil }))
	r.stop()
	path := filepath.Join(r.dir, FileName)
	good, err := os.ReadFile(path)
	r.check(err)
	good = good[:used]

	try := func(what string, certain bool, content []byte) {
		r.check(os.WriteFile(path, content, 0o600))
		s, err := (Options{}).Open(r.dir)
		if err != nil {
			if !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrVersion) || !strings.Contains(err.Error(), path) {
				t.Errorf("%s: %v", what, err)
			}
			if left, _ := os.ReadFile(path); !bytes.Equal(left, content) {
				t.Errorf("%s: the damaged file was changed", what)
			}
			return
		}
		if r.check(s.Close()); certain {
			t.Fatalf("%s: it opened", what)
		}
		r.open()
		if r.status("q").Ready != count {
			t.Fatalf("%s: it opened with %+v", what, r.status("q"))
		}
		r.drain("q", 0, count, ack)
		r.stop()
	}
	source := rand.NewChaCha8([32]byte{byte(damageRuns.Add(1))})
	garbage, random := make([]byte, used), rand.New(source)
	_, _ = source.Read(garbage) // it never fails
	try("garbage", true, garbage)
	for _, size := range []int{0, 1, page, 2 * page, 3*page + 1, used / 2, used - 1} {
		try(fmt.Sprint("cut to ", size), true, good[:size])
	}
	for at := 0; at < used; at += page {
		try(fmt.Sprint("zeros at ", at), at < 2*page, slices.Concat(good[:at], make([]byte, page), good[at+page:]))
		try(fmt.Sprint("garbage at ", at), at < 2*page, slices.Concat(good[:at], garbage[at:at+page], good[at+page:]))
		for _, within := range []int{16, 80, page} { // a page's header, its index, its content
			flipped, i := slices.Clone(good), at+random.IntN(within)
			flipped[i] ^= 1 << random.IntN(8)
			try(fmt.Sprint("a bit at ", i), false, flipped)
		}
	}
}

func TestDamageWhileOpenStopsTheQueue(t *testing.T) {
	r := newRig(t, "q")
	r.check(r.publish(numbered(toQueue("q", 5000), 0, 100)))
	r.restart()
	r.check(os.Truncate(filepath.Join(r.dir, FileName), int64(2*r.store.db.Info().PageSize)))
	var err error
	for err == nil { // the front of the queue may be in memory
		_, _, err = r.Get("q")
	}
	if !errors.Is(err, ErrDamaged) {
		t.Errorf("Get: %v", err)
	}
	if err := r.publish(numbered(toQueue("q", 1), 0, 1)); !errors.Is(err, ErrDamaged) {
		t.Errorf("Publish: %v", err)
	}
}

type blockLog chan string

func (l blockLog) Blocked(reason string) { l <- reason }
func (blockLog) Warn(error)              {}

func TestAFullStoreRefusesPublishesUntilItIsDrained(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := (&rig{TB: t, dir: t.TempDir(), opts: Options{MaxSize: 1 << 20}}).start("q")
		news := make(blockLog, 10)
		r.broker.Connect("", news)
		sent := 0
		var err error
		for ; err == nil; sent += 20 {
			err = r.publish(numbered(toQueue("q", 2000), sent, 20))
		}
		if !errors.Is(err, messaging.ErrUnconfirmed) || !errors.Is(err, messaging.ErrBlocked) || <-news == "" {
			t.Fatalf("the publish that filled it: %v", err)
		}
		if err := r.publish(numbered(toQueue("q", 1), 0, 1)); !errors.Is(err, messaging.ErrBlocked) || errors.Is(err, messaging.ErrUnconfirmed) {
			t.Fatalf("the next publish: %v", err)
		}
		r.check(r.broker.SyncDefined(t.Context()))
		r.drain("q", 0, 200, ack)
		if reason := <-news; reason != "" {
			t.Fatalf("still blocked: %s", reason)
		}
		r.check(r.publish(numbered(toQueue("q", 2000), sent, 20)))
		r.crash()
		r.drain("q", 200, sent+20-200, ack)
	})
}

// A failingStore has no room for new entries while full is set.
type failingStore struct {
	broker.Store
	full *atomic.Bool
}

func (s failingStore) Commit(c *broker.Changes) error {
	if s.full.Load() && slices.ContainsFunc(c.Lanes, func(l broker.LaneChange) bool { return len(l.Appended) > 0 }) {
		return syscall.ENOSPC
	}
	return s.Store.Commit(c)
}

func TestAMoveThatCannotBeWrittenLosesNothing(t *testing.T) {
	for _, recovers := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var full atomic.Bool
			r := (&rig{TB: t, dir: t.TempDir(), wrap: func(s broker.Store) broker.Store { return failingStore{s, &full} }}).start("q")
			r.check(r.publish(numbered(toQueue("q", 1), 0, 6)))
			full.Store(true)
			r.drain("q", 0, 2, drop)
			r.drain("q", 2, 2, later)
			r.drain("q", 4, 2, ack)
			time.Sleep(time.Second)
			full.Store(!recovers)
			time.Sleep(time.Second)
			if r.crash(); recovers {
				r.expect(broker.QueueStatus{Name: "q", Waiting: 2, DeadLetters: 2})
			} else {
				r.expect(broker.QueueStatus{Name: "q", Ready: 4})
			}
		})
	}
}

func TestDeliveryWaitsForDeadLettersToBeWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 30
		var full atomic.Bool
		r := (&rig{TB: t, dir: t.TempDir(), wrap: func(s broker.Store) broker.Store { return failingStore{s, &full} }}).start("q")
		r.check(r.publish(numbered(toQueue("q", 1<<20), 0, count)))
		full.Store(true)
		c, dropped := r.consume(broker.Source{Queue: "q", Prefetch: 1}), 0
		for d, ok := c.Next(); ok; d, ok = c.Next() {
			c.Settle(driver.Settlement{Tag: d.Tag, Outcome: driver.Dead})
			dropped++
		}
		if dropped > count/2 {
			t.Errorf("%d MiB of dead letters wait in memory", dropped)
		}
		full.Store(false)
		if id := c.next().Record.ID(); id != fmt.Sprint(dropped) {
			t.Errorf("delivery resumed at %s, want %d", id, dropped)
		}
	})
}
