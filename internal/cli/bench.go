package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/ferrymq/ferry/messaging"
)

const (
	benchPrefetch = 1024
	// The backlog is bounded, so that a run ends soon after its time is up and
	// cannot fill a broker that others use.
	benchBacklog      = 20_000
	benchBacklogBytes = 256 << 20
	latencySamples    = 100_000
)

type benchFlags struct {
	duration                       positiveDuration
	count, size, publishers, batch positiveInt
}

func (a *app) benchCommand() *cobra.Command {
	f := benchFlags{size: 256, publishers: 4, batch: 100}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure a broker's throughput and latency",
		Long: `Measure a broker's throughput and latency.

Messages go, confirmed, through a durable queue that is made for the run and
removed after it. The rate counts from the first publish until the last message
is handled. The latency is that of one publish, until its batch is confirmed.`,
		Example: `  ferry bench
  ferry bench --publishers 64 --batch 1 --duration 10s
  ferry bench --url memory:// --count 1000000 --json`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.bench(cmd.Context(), f) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.Var(&f.duration, "duration", "publish for this long (default 3s, unless --count is given)")
	flags.VarP(&f.count, "count", "n", "publish this many messages")
	flags.Var(&f.size, "size", "bytes in a body")
	flags.Var(&f.publishers, "publishers", "publishes under way at once")
	flags.Var(&f.batch, "batch", "messages in a publish")
	return cmd
}

// A benchmark is one run of the bench command.
type benchmark struct {
	*app
	flags                   benchFlags
	backlog                 int64 // the most messages that are sent and not yet handled
	room                    *semaphore.Weighted
	claimed, sent, received atomic.Int64
	mu                      sync.Mutex
	latencies               []time.Duration // a uniform sample
	publishes               int
}

func (a *app) bench(ctx context.Context, f benchFlags) error {
	if f.duration == 0 && f.count == 0 {
		f.duration = positiveDuration(3 * time.Second)
	}
	if f.size > messaging.MaxBodySize {
		return usagef("--size can be at most %d", messaging.MaxBodySize)
	}
	backlog := min(benchBacklog, benchBacklogBytes/f.size)
	if f.batch > backlog/f.publishers {
		return usagef("--publishers times --batch can be at most %d for bodies of this --size; lower one of them", backlog)
	}
	b := &benchmark{app: a, flags: f, backlog: int64(backlog), room: semaphore.NewWeighted(int64(backlog))}
	return a.withAnyBroker(ctx, func(s session) error { return b.run(ctx, s) })
}

func (b *benchmark) run(ctx context.Context, s session) (err error) {
	setup, cancel := b.bounded(ctx)
	defer cancel()
	publisher, err := s.Publisher(setup, messaging.PublisherConfig{})
	if err != nil {
		return err
	}
	// A durable subscription's queue can be removed with no right to administer.
	id := "bench-" + rand.Text()
	consumer, err := s.Consumer(setup, messaging.ConsumerConfig{ID: id})
	if err != nil {
		return err
	}
	config := messaging.SubscriptionConfig{Topic: id, Durable: true, Prefetch: benchPrefetch}
	subscription, err := consumer.Subscribe(setup, config, b.handle)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := b.uninterrupted(ctx)
		defer cancel()
		err = cmp.Or(err, subscription.Unsubscribe(ctx))
	}()

	elapsed, err := b.measure(ctx, publisher, subscription.Queue())
	if errors.Is(err, messaging.ErrUnsupported) {
		return withCode(ExitUsage, errors.New(`bench publishes to a queue, and this broker has only topics; use "ferry serve" or RabbitMQ`))
	} else if err != nil {
		return err
	}
	return cmp.Or(b.report(s.address, elapsed), ctx.Err())
}

func (b *benchmark) handle(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
	// A message that an outage repeats has had its room back already.
	if b.received.Add(1) <= b.sent.Load() {
		b.room.Release(1)
	}
	return messaging.Ack, nil
}

// measure publishes until the count, the time or ctx is up, and waits for it
// all to arrive.
func (b *benchmark) measure(ctx context.Context, publisher messaging.Publisher, queue string) (time.Duration, error) {
	defer b.progress(func() string { return "received " + plural(b.received.Load(), "message") })()
	body := make([]byte, b.flags.size)
	_, _ = rand.Read(body) // it never fails
	batch := slices.Repeat([]messaging.Message{{Queue: queue, Body: body}}, int(b.flags.batch))

	start := time.Now()
	publishers, running := errgroup.WithContext(ctx)
	for range b.flags.publishers {
		publishers.Go(func() error {
			for running.Err() == nil {
				n := b.claim()
				if n <= 0 {
					break
				}
				if err := b.publish(ctx, publisher, batch[:n]); err != nil {
					return err
				}
				if b.flags.duration > 0 && time.Since(start) >= time.Duration(b.flags.duration) {
					break
				}
			}
			return nil
		})
	}
	if err := publishers.Wait(); err != nil {
		return 0, err
	}
	ctx, cancel := b.uninterrupted(ctx)
	defer cancel()
	err := b.awaitRoom(ctx, b.backlog)
	return time.Since(start), err
}

// claim returns the size of the next batch.
func (b *benchmark) claim() int64 {
	n := int64(b.flags.batch)
	if b.flags.count == 0 {
		return n
	}
	return min(n, int64(b.flags.count)-(b.claimed.Add(n)-n))
}

func (b *benchmark) awaitRoom(ctx context.Context, n int64) error {
	if b.room.Acquire(ctx, n) != nil {
		return fmt.Errorf("only %d of %d messages arrived within --timeout", b.received.Load(), b.sent.Load())
	}
	return nil
}

func (b *benchmark) publish(ctx context.Context, publisher messaging.Publisher, batch []messaging.Message) error {
	ctx, cancel := b.uninterrupted(ctx)
	defer cancel()
	if err := b.awaitRoom(ctx, int64(len(batch))); err != nil {
		return err
	}
	b.sent.Add(int64(len(batch)))
	start := time.Now()
	err := publisher.Publish(ctx, batch...)
	latency := time.Since(start)

	b.mu.Lock()
	defer b.mu.Unlock()
	if b.publishes++; len(b.latencies) < latencySamples {
		b.latencies = append(b.latencies, latency)
	} else if i := mathrand.N(b.publishes); i < latencySamples {
		b.latencies[i] = latency
	}
	return err
}

func (b *benchmark) report(address string, elapsed time.Duration) error {
	if len(b.latencies) == 0 {
		return nil // interrupted at the start
	}
	slices.Sort(b.latencies)
	percentile := func(p int) time.Duration { return b.latencies[len(b.latencies)*p/100] }
	sent, f := b.sent.Load(), b.flags
	rate := float64(sent) / elapsed.Seconds()
	if b.json {
		return b.write(object{
			{"broker", address}, {"messages", sent}, {"size", f.size}, {"publishers", f.publishers}, {"batch", f.batch},
			{"seconds", elapsed.Seconds()}, {"messages_per_second", int64(rate)},
			{"confirm_p50_us", percentile(50).Microseconds()}, {"confirm_p99_us", percentile(99).Microseconds()},
		}.jsonLine())
	}
	return b.write(fmt.Appendf(nil, `broker      %s
workload    %s of %s, %s, batches of %d
throughput  %.0f messages/s, %.1f MB/s, over %v
confirm     p50 %v, p99 %v
`, escape(address), plural(sent, "message"), plural(int(f.size), "byte"), plural(int(f.publishers), "publisher"), f.batch,
		rate, rate*float64(f.size)/1e6, elapsed.Round(time.Millisecond),
		percentile(50).Round(time.Microsecond), percentile(99).Round(time.Microsecond)))
}
