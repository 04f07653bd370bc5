package store

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func (r *rig) keys() (count int) {
	r.check(r.store.view(func(tx *bolt.Tx) error {
		for range scan(tx.Bucket([]byte(realmPrefix+"main")), nil, nil) {
			count++
		}
		return nil
	}))
	return count
}

// used is the part of the file that has ever been written.
func (r *rig) used() (size int64) {
	r.check(r.store.view(func(tx *bolt.Tx) error { size = tx.Size(); return nil }))
	return size
}

// heap counts garbage too, unless it was just collected.
func heap() uint64 {
	sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// flood publishes as fast as the broker allows, in batches.
func (r *rig) flood(m messaging.Message, count int) {
	for i := 0; i < count; i += 500 {
		r.Publish(r.Context(), broker.Batch{Records: numbered(m, i, min(500, count-i))}, nil)
	}
	r.sync()
}

// cycle takes a backlog through every kind of lane, reporting after each stage.
func (r *rig) cycle(count, size int, report func(stage string)) {
	r.flood(toQueue("q", size), count)
	report("publish")
	r.restart()
	report("restart")
	r.drain("q", 0, count, drop)
	r.sync()
	report("dead-letter")
	_, err := r.Replay(r.Context(), "q")
	r.check(err)
	report("replay")
	r.drain("q", 0, count, later)
	r.sync()
	r.expect(broker.QueueStatus{Name: "q", Waiting: count})
	report("retry")
	r.check(r.DeleteQueue("q"))
	r.declare(messaging.Topology{Queues: []messaging.Queue{{Name: "q"}}})
	report("delete")
	r.flood(toQueue("q", size), count)
	report("publish-again")
	r.drain("q", 0, count, ack)
	r.sync()
	report("drain")
}

func TestABacklogStaysOnDiskAndItsSpaceIsReused(t *testing.T) {
	const count, size = 10_000, 8 << 10
	r := newRig(t, "q")
	r.cycle(count, size, func(stage string) {
		if runtime.GC(); heap() > count*size/2 {
			t.Errorf("after %s the heap has %d bytes, for a backlog of %d", stage, heap(), count*size)
		}
	})
	if r.used() > 2*count*size {
		t.Errorf("writing %d bytes five times over took %d", count*size, r.used())
	}
	if keys := r.keys(); keys != 2 {
		t.Errorf("%d keys are left, want the queue's and its lane's", keys)
	}
}

func TestFanOutIsWrittenOnce(t *testing.T) {
	const queues, count, size = 20, 100, 10 << 10
	r := newRig(t)
	for i := range queues {
		r.consume(broker.Source{Queue: fmt.Sprint(i), Pattern: "t"}).Close()
	}
	r.check(r.publish(numbered(messaging.Message{Topic: "t", Body: make([]byte, size)}, 0, count)))
	if r.used() > 2*count*size {
		t.Errorf("%d bytes to %d queues took %d", count*size, queues, r.used())
	}
	for i := range queues {
		if r.drain(fmt.Sprint(i), 0, count, ack); i%7 == 0 {
			r.restart()
		}
	}
	if r.sync(); r.keys() != 3*queues {
		t.Errorf("%d keys are left, want each queue's, its binding's and its lane's", r.keys())
	}
}

// BenchmarkBacklog needs 2 GB of disk. Run it with -benchtime=1x.
func BenchmarkBacklog(b *testing.B) {
	const count = 5_000_000
	for b.Loop() {
		r := newRig(b, "q")
		var peak atomic.Uint64
		var sampler sync.WaitGroup
		stop := make(chan struct{})
		sampler.Go(func() {
			for ticks := time.Tick(5 * time.Millisecond); ; peak.Store(max(peak.Load(), heap())) {
				select {
				case <-ticks:
				case <-stop:
					return
				}
			}
		})
		start := time.Now()
		r.cycle(count, 256, func(stage string) {
			heapMB := peak.Swap(0) / 1e6
			fmt.Printf("%-14s %5.1f s, peak heap %3d MB\n", stage, time.Since(start).Seconds(), heapMB)
			if heapMB >= 256 {
				b.Errorf("%s took %d MB of heap", stage, heapMB)
			}
			start = time.Now()
		})
		close(stop)
		sampler.Wait()
		info, err := os.Stat(filepath.Join(r.dir, FileName))
		r.check(err)
		b.ReportMetric(float64(info.Size())/1e6, "file-MB")
	}
}

// BenchmarkConfirmed passes messages of 256 bytes from publishers that await
// each batch's fsync to a consumer that acknowledges.
func BenchmarkConfirmed(b *testing.B) {
	for _, c := range []struct{ publishers, batch int }{{1, 1}, {64, 1}, {1, 500}} {
		b.Run(fmt.Sprintf("%d-publishers/batch-%d", c.publishers, c.batch), func(b *testing.B) {
			r, rounds := newRig(b, "q"), b.N/(c.publishers*c.batch)+1
			consumer := r.consume(broker.Source{Queue: "q", Prefetch: 512})
			b.ReportAllocs()
			b.ResetTimer()
			var publishers sync.WaitGroup
			for range c.publishers {
				publishers.Go(func() {
					for records, i := numbered(toQueue("q", 256), 0, c.batch), 0; i < rounds; i++ {
						if err := r.publish(records); err != nil {
							panic(err)
						}
					}
				})
			}
			for range rounds * c.publishers * c.batch {
				consumer.Settle(driver.Settlement{Tag: consumer.next().Tag})
			}
			publishers.Wait()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
			b.ReportMetric(float64(b.N)/float64(r.broker.Stats().Commits), "msg/commit")
		})
	}
}
