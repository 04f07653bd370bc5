//go:build unix

package realm_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/server"
)

const dataDirVariable = "FERRY_TEST_SERVER_DATA"

// The server takes its listener from its parent, and lives until its input
// ends. A line of input caps the size of its files, which is how a full disk
// looks to it, or with 0 lifts the cap.
func init() {
	runAsServer = func() {
		dir := os.Getenv(dataDirVariable)
		if dir == "" {
			return
		}
		listener, err := net.FileListener(os.NewFile(3, "listener"))
		if err != nil {
			log.Fatal(err)
		}
		s, err := server.New(server.Config{DataDir: dir, Logger: zap.NewNop()})
		if err != nil {
			log.Fatal(err)
		}
		go func() { log.Fatal(s.Serve(listener)) }()
		var original syscall.Rlimit
		for err = syscall.Getrlimit(syscall.RLIMIT_FSIZE, &original); err == nil; fmt.Println("done") {
			limit := original
			if _, err := fmt.Scanln(&limit.Cur); err != nil {
				os.Exit(0)
			}
			if limit.Cur == 0 {
				limit = original
			}
			err = syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit)
		}
		log.Fatal(err)
	}
}

// A process is a server that can be killed, and keeps its port when it is.
type process struct {
	t        *testing.T
	url, dir string
	listener *os.File
	cmd      *exec.Cmd
	input    io.Writer
	output   *bufio.Reader
}

func startProcess(t *testing.T) *process {
	addr, port := holdPort(t)
	p := &process{t: t, url: "realm://" + addr, dir: t.TempDir(), listener: port}
	p.start()
	t.Cleanup(p.kill)
	return p
}

func (p *process) start() {
	p.cmd = exec.Command(must[string](p.t)(os.Executable()))
	p.cmd.Env = append(os.Environ(), dataDirVariable+"="+p.dir, "GORACE=halt_on_error=1")
	p.cmd.ExtraFiles, p.cmd.Stderr = []*os.File{p.listener}, p.t.Output()
	p.input = must[io.WriteCloser](p.t)(p.cmd.StdinPipe())
	p.output = bufio.NewReader(must[io.ReadCloser](p.t)(p.cmd.StdoutPipe()))
	check(p.t, p.cmd.Start())
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	if err := p.cmd.Wait(); p.cmd.ProcessState.Exited() {
		p.t.Errorf("the server had ended by itself: %v", err)
	}
}

func (p *process) limitFiles(size int) {
	must[int](p.t)(fmt.Fprintln(p.input, size))
	must[string](p.t)(p.output.ReadString('\n'))
}

func TestKillsLoseNothing(t *testing.T) {
	t.Parallel()
	const kills, maxAttempts = 50, 3
	p := startProcess(t)
	c := open(t, p.url)

	// A message's ID begins with what its handler does.
	var acked, confirmed sync.Map
	var confirms atomic.Int64
	retry := messaging.RetryPolicy{MaxAttempts: maxAttempts, Delay: 5 * time.Millisecond}
	c.subscribe("worker", messaging.SubscriptionConfig{Queue: "load", Prefetch: 256, Retry: retry},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			switch {
			case string(d.Body) != strings.Repeat(d.ID, 10):
				t.Errorf("message %q has the body %q", d.ID, d.Body)
			case strings.HasPrefix(d.ID, "fail"):
				return messaging.Requeue, errors.New("reason of " + d.ID)
			}
			acked.Store(d.ID, true)
			return messaging.Ack, nil
		})
	publisher := c.publisher(messaging.PublisherConfig{MaxAttempts: -1})
	loading, stopLoad := context.WithCancel(t.Context())
	var load sync.WaitGroup
	defer load.Wait()
	defer stopLoad()
	for worker := range 4 {
		load.Go(func() {
			for i := 0; loading.Err() == nil; i++ {
				batch := make([]messaging.Message, 1+3*worker)
				for k := range batch {
					id := fmt.Sprintf("%s-%d-%d-%d", []string{"ack", "ack", "ack", "fail"}[(i+k)%4], worker, i, k)
					batch[k] = messaging.Message{Queue: "load", ID: id, Body: []byte(strings.Repeat(id, 10))}
				}
				if publisher.Publish(loading, batch...) == nil {
					for _, m := range batch {
						confirmed.Store(m.ID, true)
					}
					confirms.Add(1)
				}
			}
		})
	}

	// Just before each kill, one message uses an attempt and another dies.
	random := rand.New(rand.NewPCG(1, 2))
	for round := range kills {
		queue, before := fmt.Sprint("round ", round), confirms.Load()
		check(t, c.Admin().Declare(t.Context(), queues(queue)))
		eventually(t, "the load resumed", func() bool { return confirms.Load() > before+4 })
		check(t, publisher.Publish(t.Context(), messaging.Message{Queue: queue, ID: "dies"}, messaging.Message{Queue: queue, ID: "retried"}))
		for _, status := range []messaging.ConsumerStatus{messaging.Drop, messaging.Requeue} {
			check(t, must[*messaging.Delivery](t)(c.Admin().Get(t.Context(), queue)).Settle(status, errors.New(queue)))
		}
		time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond) // to vary where the kill lands
		p.kill()
		p.start()
		eventually(t, "the client reconnected", func() bool { return errOf(c.Admin().Inspect(t.Context(), queue)) == nil })
	}
	stopLoad()
	load.Wait()

	for round := range kills {
		queue := fmt.Sprint("round ", round)
		eventually(t, "the retry came due", func() bool { return c.inspect(queue).Messages > 0 })
		d := must[*messaging.Delivery](t)(c.Admin().Get(t.Context(), queue))
		check(t, d.Settle(messaging.Ack, nil))
		dead := must[[]messaging.DeadLetter](t)(c.Admin().DeadLetters(t.Context(), queue, 0))
		if d.ID != "retried" || d.Attempt != 2 || d.Remaining != 0 || len(dead) != 1 || dead[0].ID != "dies" || dead[0].Reason != queue {
			t.Errorf("%s left %+v and the dead letters %+v", queue, d, dead)
		}
	}
	var total, missing int
	defer func() { t.Logf("%d messages were confirmed, and %d are missing", total, missing) }()
	eventually(t, "every confirmed message was acknowledged or dead-lettered", func() bool {
		dead := map[any]bool{}
		for _, letter := range must[[]messaging.DeadLetter](t)(c.Admin().DeadLetters(t.Context(), "load", 0)) {
			if dead[letter.ID] = true; letter.Attempts != maxAttempts || letter.Reason != "reason of "+letter.ID {
				t.Fatalf("got the dead letter %+v", letter)
			}
		}
		total, missing = 0, 0
		for id := range confirmed.Range {
			if _, ok := acked.Load(id); !ok && !dead[id] {
				missing++
			}
			total++
		}
		return missing == 0
	})
}

func TestFullDiskRefusesPublishesAndRecovers(t *testing.T) {
	t.Parallel()
	for name, addSpace := range map[string]bool{"when space is added": true, "when consumers drain": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := startProcess(t)
			c := open(t, p.url)
			publisher := c.publisher(messaging.PublisherConfig{Topology: queues("q")})
			p.limitFiles(4 << 20)

			confirmed := map[string]bool{}
			filling, stop := context.WithCancel(t.Context())
			var fill sync.WaitGroup
			defer fill.Wait()
			defer stop()
			fill.Go(func() {
				for i := range 1000 {
					m := messaging.Message{Queue: "q", ID: fmt.Sprint(i), Body: make([]byte, 32<<10)}
					if err := publisher.Publish(filling, m); err != nil {
						return
					}
					confirmed[m.ID] = true
				}
			})
			c.awaitEvent(messaging.EventBlocked)
			eventually(t, "a publish was refused", func() bool {
				ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
				defer cancel()
				err := publisher.Publish(ctx, messaging.Message{Queue: "q", Body: make([]byte, 32<<10)})
				return errors.Is(err, messaging.ErrBlocked) && !errors.Is(err, messaging.ErrUnconfirmed)
			})
			wantErr(t, c.Health(), messaging.ErrBlocked)
			stop()
			if fill.Wait(); len(confirmed) == 0 {
				t.Fatal("nothing fitted on the disk")
			}

			if addSpace {
				p.limitFiles(0)
				check(t, publisher.Publish(t.Context(), messaging.Message{Queue: "q"}))
				p.kill() // what was confirmed must be on that disk
				p.start()
			}
			got := open(t, p.url).collect("", messaging.SubscriptionConfig{Queue: "q"})
			for len(confirmed) > 0 {
				delete(confirmed, receive(t, got).ID)
			}
			check(t, publisher.Publish(t.Context(), messaging.Message{Queue: "q", ID: "after"}))
			eventually(t, "the new message came", func() bool { return receive(t, got).ID == "after" })
			eventually(t, "the client was healthy", func() bool { return c.Health() == nil })
		})
	}
}
