package store

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// fill leaves one of everything in the store. It runs in a synctest bubble.
func fill(r *rig) {
	r.declare(messaging.Topology{
		Exchanges: []messaging.Exchange{{Name: "x", Type: "topic"}, {Name: "fleeting", Transient: true}},
		Queues: []messaging.Queue{
			{Name: "q", MaxLength: 100, Arguments: map[string]any{"x-message-ttl": 1 << 40}},
			{Name: "copy"}, {Name: "fleeting", Transient: true},
		},
		Bindings: []messaging.Binding{{Exchange: "x", Queue: "q", RoutingKey: "a.*"}, {Exchange: "x", Queue: "fleeting"}, {Exchange: "fleeting", Queue: "q"}},
	})
	r.broker.SetMetadata("key", "value")
	r.check(r.store.Put(map[string][]byte{"setting": []byte("on")}))
	r.consume(broker.Source{Queue: "copy", Pattern: "t/+", From: "me"}).Close()
	c := r.consume(broker.Source{Queue: "q", Pattern: "t/#", Prefetch: 4})
	r.check(r.publish(numbered(messaging.Message{Topic: "t/1", Body: make([]byte, 300)}, 0, 6)))
	c.Cancel()
	for _, s := range []driver.Settlement{ack, drop, later} {
		s.Tag = c.next().Tag
		c.Settle(s)
	}
	c.Drop()
	r.sync()
}

// inspect checks what fill left.
func inspect(r *rig) {
	r.expect(broker.QueueStatus{Name: "q", Ready: 3, Waiting: 1, DeadLetters: 1})
	if got := r.broker.Metadata(""); !maps.Equal(got, map[string]string{"key": "value"}) {
		r.Errorf("metadata is %v", got)
	}
	if settings, err := r.store.List("set"); err != nil || string(settings["setting"]) != "on" {
		r.Errorf("settings are %q, %v", settings, err)
	}
	if realms, err := r.store.Realms(); err != nil || !slices.Equal(realms, []string{"main"}) {
		r.Errorf("realms are %q, %v", realms, err)
	}
	if _, err := r.Inspect("fleeting"); !errors.Is(err, messaging.ErrNotFound) {
		r.Errorf("the transient queue: %v", err)
	}
	r.declare(messaging.Topology{Queues: []messaging.Queue{{Name: "q", MaxLength: 100, Arguments: map[string]any{"x-message-ttl": int64(1 << 40)}}}})
	dead, err := r.DeadLetters("q", 0)
	if r.check(err); len(dead) != 1 || dead[0].Record.ID() != "1" || dead[0].Reason != "bad" || dead[0].Attempts != 1 || !dead[0].At.Equal(time.Now()) {
		r.Errorf("dead letters are %+v", dead)
	}
	r.check(r.publish(numbered(messaging.Message{Topic: "t/2"}, 6, 1)))
	r.check(r.publish(numbered(messaging.Message{Exchange: "x", RoutingKey: "a.b"}, 7, 1)))
	r.drain("copy", 0, 7, ack)

	c, start := r.consume(broker.Source{Queue: "q"}), time.Now()
	var got []string
	for range 6 {
		if len(got) == 5 {
			time.Sleep(time.Hour - time.Second)
		}
		d := c.next()
		got = append(got, fmt.Sprint(d.Record.ID(), " ", d.Attempt, " ", d.Redelivered, " ", time.Since(start)))
	}
	if want := []string{"3 1 true 0s", "4 1 false 0s", "5 1 false 0s", "6 1 false 0s", "7 1 false 0s", "2 2 false 1h0m0s"}; !slices.Equal(got, want) {
		r.Errorf("deliveries are %q, want %q", got, want)
	}
}

func TestEverythingDurableSurvivesACrash(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		fill(r)
		r.crash()
		inspect(r)
	})
}

var writeGolden = flag.Bool("write-golden", false, "write testdata's store for a new format version")

func TestEachReleasedFormatOpens(t *testing.T) {
	if *writeGolden {
		synctest.Test(t, func(t *testing.T) {
			fill((&rig{TB: t, dir: filepath.Join("testdata", "format"+formatVersion)}).start())
		})
	}
	synctest.Test(t, func(t *testing.T) {
		r := &rig{TB: t, dir: t.TempDir()}
		r.check(os.CopyFS(r.dir, os.DirFS("testdata/format1")))
		inspect(r.start())
	})
}

func TestPoisonIsCountedAcrossRestarts(t *testing.T) {
	r := newRig(t, "q")
	r.check(r.publish(numbered(toQueue("q", 1), 0, 2)))
	for range driver.SuspectAfter + driver.ConvictAfter {
		r.expect(broker.QueueStatus{Name: "q", Ready: 2})
		r.consume(broker.Source{Queue: "q"}).Drop()
		r.restart()
	}
	r.expect(broker.QueueStatus{Name: "q", Ready: 1, DeadLetters: 1})
	r.drain("q", 1, 1, ack)
}

func TestAcknowledgementsAreWrittenWithNoPublishToRideOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "q")
		r.check(r.publish(numbered(toQueue("q", 1), 0, 3)))
		r.drain("q", 0, 3, ack)
		time.Sleep(time.Second)
		r.crash()
		r.expect(broker.QueueStatus{Name: "q"})
	})
}

func TestLargeArgumentsSurviveARestart(t *testing.T) {
	r := newRig(t)
	topology := messaging.Topology{
		Queues:   []messaging.Queue{{Name: "q", Arguments: map[string]any{"x-message-ttl": int64(math.MaxInt64)}}},
		Bindings: []messaging.Binding{{Exchange: "amq.fanout", Queue: "q", Arguments: map[string]any{"a": strings.Repeat("v", 1<<16)}}},
	}
	r.declare(topology)
	r.restart()
	r.check(r.publish(numbered(messaging.Message{Exchange: "amq.fanout"}, 0, 1)))
	r.declare(topology)
	r.expect(broker.QueueStatus{Name: "q", Ready: 1})
}

func TestRealmsAreSeparate(t *testing.T) {
	r := newRig(t, "q")
	other, err := broker.New(broker.Options{Store: r.store.Realm("other")})
	r.check(err)
	other.SetMetadata("a", "b")
	if r.check(other.Close()); len(other.Queues()) != 0 {
		t.Errorf("the other realm has %v", other.Queues())
	}
	if realms, _ := r.store.Realms(); !slices.Equal(realms, []string{"main", "other"}) {
		t.Errorf("realms are %q", realms)
	}
}

// A stored broker that restarts must do just what one in memory does.
func TestAStoredBrokerMatchesOneInMemory(t *testing.T) {
	for seed := range uint64(6) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				plain, err := broker.New(broker.Options{})
				stored := newRig(t)
				stored.check(err)
				defer plain.Close()
				rigs := []*rig{stored, {TB: t, broker: plain, Session: plain.Connect("", nil)}}
				for step := range uint64(150) {
					var saw [2]string
					for i, r := range rigs {
						saw[i] = randomStep(r, rand.New(rand.NewPCG(seed, step)), int(step))
					}
					time.Sleep(time.Second)
					synctest.Wait()
					if a, b := fmt.Sprint(saw[0], stored.broker.Queues()), fmt.Sprint(saw[1], plain.Queues()); a != b {
						t.Fatalf("step %d:\nstored:    %s\nin memory: %s", step, a, b)
					}
				}
				for _, q := range []string{"a", "b"} {
					stored.check(stored.DeleteQueue(q))
				}
				stored.sync()
				if keys := stored.keys(); keys != 0 {
					t.Errorf("%d keys are left with no queue", keys)
				}
			})
		})
	}
}

func randomStep(r *rig, random *rand.Rand, step int) string {
	queue := []string{"a", "b"}[random.IntN(2)]
	switch n := random.IntN(20); {
	case n < 6:
		m := messaging.Message{Topic: "t", Body: make([]byte, []int{1, 500, 50_000}[random.IntN(3)])}
		return fmt.Sprint(r.publish(numbered(m, step*10, 1+random.IntN(9))))
	case n < 14:
		c, saw := r.consume(broker.Source{Queue: queue, Pattern: "t", Prefetch: 1 + random.IntN(20)}), ""
		c.Cancel()
		for d, ok := c.Next(); ok; d, ok = c.Next() {
			saw += fmt.Sprint(d.Record.ID(), ":", d.Attempt, d.Redelivered, len(d.Record), " ")
			// Delays that never end together, so that the order is certain.
			delay := time.Duration(1+random.IntN(3)) * 3001 * time.Millisecond
			c.Settle(driver.Settlement{Tag: d.Tag * uint64(random.IntN(2)), Outcome: driver.Outcome(random.IntN(3)), Delay: delay, Reason: "r"})
		}
		c.Drop()
		return saw
	case n < 16:
		dead, _ := r.DeadLetters(queue, 1+random.IntN(5))
		var ids []string
		for _, d := range dead[len(dead)/2:] {
			ids = append(ids, d.Record.ID())
		}
		remove := r.Replay
		if random.IntN(2) == 0 {
			remove = r.Discard
		}
		count, err := remove(r.Context(), queue, ids...)
		return fmt.Sprint(ids, count, err)
	case n == 16:
		return fmt.Sprint(r.Purge(queue))
	case n == 17 && random.IntN(4) == 0:
		return fmt.Sprint(r.DeleteQueue(queue))
	case r.store != nil:
		r.restart()
	}
	return ""
}

func TestATemporaryQueueSurvivesACrash(t *testing.T) {
	r := newRig(t)
	r.consume(broker.Source{Queue: "q", Kind: driver.Temporary, Pattern: "t"})
	r.check(r.publish(numbered(messaging.Message{Topic: "t"}, 0, 3)))
	r.crash()
	r.check(r.publish(numbered(messaging.Message{Topic: "t"}, 3, 1)))
	r.drain("q", 0, 4, ack)
}
