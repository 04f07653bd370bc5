package store

import (
	"testing"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/transport/driver"
)

// spilledRig has a volatile queue "q" that holds ten times what memory allows
// it. Of its messages 0 is dead, 1 waits for a retry, 2 to 9 were handed back,
// and the returned consumer holds 2 to 5 of those.
func spilledRig(t *testing.T) (*rig, *consumer) {
	r := (&rig{TB: t, dir: t.TempDir(), limits: broker.Options{MaxQueueBytes: 100 << 10}}).start()
	first := r.consume(broker.Source{Queue: "q", Kind: driver.Temporary, Volatile: true, Prefetch: 10})
	r.check(r.publish(numbered(toQueue("q", 1000), 0, 10)))
	for _, s := range []driver.Settlement{drop, later} {
		s.Tag = first.next().Tag
		first.Settle(s)
	}
	first.Close()
	stuck := r.consume(broker.Source{Queue: "q", Kind: driver.Temporary, Volatile: true, Prefetch: 4})
	r.check(r.publish(numbered(toQueue("q", 1000), 10, 990)))
	r.sync()
	if r.storedLanes() != 3 {
		t.Fatalf("%d lanes are stored, want the ready, dead and retry lanes", r.storedLanes())
	}
	return r, stuck
}

func (r *rig) storedLanes() int {
	_, lanes, err := r.store.Realm("main").Load()
	r.check(err)
	return len(lanes)
}

func TestAVolatileQueueSpillsAndLosesNothing(t *testing.T) {
	r, stuck := spilledRig(t)
	if got, want := r.status("q"), (broker.QueueStatus{Name: "q", Ready: 994, Unsettled: 4, Waiting: 1, DeadLetters: 1, Consumers: 1}); got != want {
		t.Fatalf("the queue is %+v, want %+v", got, want)
	}
	stuck.Settle(driver.Settlement{Tag: stuck.next().Tag})
	stuck.Close()
	r.drain("q", 3, 997, ack)
	if n, err := r.Replay(t.Context(), "q"); n != 1 || err != nil {
		t.Fatalf("replayed %d: %v", n, err)
	}
	r.drain("q", 0, 1, ack)
}

func TestASpilledQueueGoesFromTheStoreAtARestart(t *testing.T) {
	r, _ := spilledRig(t)
	r.crash()
	if _, found := r.broker.Queue("q"); found || r.storedLanes() != 0 {
		t.Errorf("the queue exists: %v; %d lanes are stored", found, r.storedLanes())
	}
}

func TestASpilledQueueReturnsToMemoryOnceItIsEmpty(t *testing.T) {
	r := (&rig{TB: t, dir: t.TempDir(), limits: broker.Options{MaxQueueBytes: 100 << 10}}).start()
	r.consume(broker.Source{Queue: "q", Kind: driver.Temporary, Volatile: true}).Close()
	for _, step := range []struct{ messages, lanes int }{{500, 1}, {5, 0}, {500, 1}, {5, 0}} {
		r.check(r.publish(numbered(toQueue("q", 1000), 0, step.messages)))
		if r.sync(); r.storedLanes() != step.lanes {
			t.Fatalf("with %d messages %d lanes are stored, want %d", step.messages, r.storedLanes(), step.lanes)
		}
		r.drain("q", 0, step.messages, ack)
	}
}
