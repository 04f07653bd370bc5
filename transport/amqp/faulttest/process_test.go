package faulttest

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"testing"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

// workerEnv makes the test binary a consumer process, on the URL that it holds.
const workerEnv = "FAULTTEST_WORKER"

// Bodies that a worker treats specially.
const (
	hangOnce = "hang" // the handler never returns, unless the message is redelivered
	poison   = "poison"
)

// runWorker consumes until its standard input ends, and prints each step.
func runWorker(url string) {
	must := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	ctx := context.Background()
	conn, err := transport.Open(ctx, url)
	must(err)
	consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{})
	must(err)
	_, err = consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: jobsQueue},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			fmt.Println("start", d.ID, d.Attempt)
			switch body := string(d.Body); {
			case body == poison:
				self, err := os.FindProcess(os.Getpid())
				must(err)
				must(self.Kill())
				select {}
			case body == hangOnce && !d.Redelivered:
				select {}
			}
			fmt.Println("done", d.ID, d.Attempt)
			return messaging.Ack, nil
		})
	must(err)
	_, err = io.Copy(io.Discard, os.Stdin)
	must(err)
	must(conn.Close(ctx))
}

// A crew runs worker processes on one queue, as a supervisor would.
type crew struct {
	t     *testing.T
	vhost rabbittest.Vhost
	conn  messaging.Connection
	ids   []string
	stop  func()

	mu      sync.Mutex
	running map[*os.Process]bool
	steps   map[string]int // counted by "start ID" and "done ID"
	deaths  int
}

// startCrew publishes 60 messages, whose IDs are their positions, and keeps
// size workers running. special has the bodies of those that have one.
func startCrew(t *testing.T, size int, special map[int]string) *crew {
	t.Helper()
	t.Parallel()
	c := &crew{t: t, vhost: rabbittest.Shared(t).Vhost(t), running: map[*os.Process]bool{}, steps: map[string]int{}}
	c.conn, _ = open(t, c.vhost.URL())
	publisher, err := c.conn.Publisher(within(t, patience), messaging.PublisherConfig{
		Topology: messaging.Topology{Queues: []messaging.Queue{{Name: jobsQueue}}},
	})
	check(t, err)
	batch := make([]messaging.Message, 60)
	for i := range batch {
		batch[i] = messaging.Message{Queue: jobsQueue, ID: strconv.Itoa(i), Body: []byte(special[i])}
		if special[i] != poison {
			c.ids = append(c.ids, batch[i].ID)
		}
	}
	check(t, publisher.Publish(within(t, patience), batch...))

	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	for range size {
		wg.Go(func() {
			for ctx.Err() == nil {
				if err := c.runOne(ctx); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	c.stop = func() { cancel(); wg.Wait() }
	t.Cleanup(c.stop)
	return c
}

// runOne runs a worker until it is killed, or has drained after ctx's end.
func (c *crew) runOne(ctx context.Context) error {
	cmd := exec.CommandContext(ctx, os.Args[0])
	cmd.Env, cmd.Stderr, cmd.WaitDelay = append(os.Environ(), workerEnv+"="+c.vhost.URL()), os.Stderr, patience
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	cmd.Cancel = stdin.Close
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	c.mu.Lock()
	if err = cmd.Start(); err == nil {
		c.running[cmd.Process] = true
	}
	c.mu.Unlock()
	if err != nil {
		return err
	}
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		var step, id string
		var attempt int
		if _, err := fmt.Sscan(lines.Text(), &step, &id, &attempt); err != nil || attempt != 1 {
			c.t.Errorf("a worker said %q, but a crash uses up no attempt", lines.Text())
		}
		c.mu.Lock()
		c.steps[step+" "+id]++
		c.mu.Unlock()
	}
	err = cmd.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.running, cmd.Process)
	switch {
	case !cmd.ProcessState.Exited():
		c.deaths++
	case !cmd.ProcessState.Success():
		return fmt.Errorf("a worker failed: %w", err)
	}
	return nil
}

func (c *crew) await(step, id string) {
	c.t.Helper()
	eventually(c.t, func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.steps[step+" "+id] == 0 {
			return fmt.Errorf("after %d deaths no worker has said %s %s", c.deaths, step, id)
		}
		return nil
	})
}

// finish waits until the sound messages are handled and the queue is as
// wanted, stops the workers, and returns the dead letters.
func (c *crew) finish(want messaging.QueueInfo) []messaging.DeadLetter {
	c.t.Helper()
	for _, id := range c.ids {
		c.await("done", id)
	}
	awaitQueue := func() {
		eventually(c.t, func() error {
			info, err := c.conn.Admin().Inspect(within(c.t, patience), jobsQueue)
			if err == nil && info != want {
				err = fmt.Errorf("the queue has %+v, want %+v", info, want)
			}
			return err
		})
	}
	awaitQueue()
	c.stop()
	want.Consumers = 0
	awaitQueue()
	letters, err := c.conn.Admin().DeadLetters(within(c.t, patience), jobsQueue, 0)
	check(c.t, err)
	check(c.t, c.conn.Close(within(c.t, patience)))
	eventually(c.t, func() error {
		left, err := c.vhost.Connections()
		if len(left) > 0 {
			return fmt.Errorf("connections are left: %+v", left)
		}
		return err
	})
	return letters
}

func TestConsumerKilledMidHandler(t *testing.T) {
	c := startCrew(t, 1, map[int]string{20: hangOnce})
	c.await("start", "20")
	c.mu.Lock()
	for worker := range c.running {
		if err := worker.Kill(); err != nil {
			t.Error(err)
		}
	}
	c.mu.Unlock()
	c.finish(messaging.QueueInfo{Consumers: 1})
	if runs := c.steps["start 20"]; runs != 2 || c.deaths != 1 {
		t.Errorf("the message ran %d times over %d deaths, want 2 over 1", runs, c.deaths)
	}
}

func TestMessageKillsItsConsumerEveryTime(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprint(size, " workers"), func(t *testing.T) {
			c := startCrew(t, size, map[int]string{10: poison})
			letters := c.finish(messaging.QueueInfo{Consumers: size, DeadLetters: 1})
			if len(letters) != 1 || letters[0].ID != "10" || letters[0].Reason != driver.PoisonReason {
				t.Errorf("the dead letters are %+v, want message 10 alone, as poison", letters)
			}
			t.Logf("it killed %d processes", c.deaths)
		})
	}
}
