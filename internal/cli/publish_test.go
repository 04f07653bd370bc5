package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/internal/brokertest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/memory"
)

func numbers(from, to int) string {
	var b strings.Builder
	for n := from; n <= to; n++ {
		fmt.Fprintln(&b, n)
	}
	return b.String()
}

func bodies(broker *memory.Broker) (all []string) {
	for _, m := range broker.Published() {
		all = append(all, string(m.Body))
	}
	return all
}

func TestPublishBeforeAnyoneSubscribes(t *testing.T) {
	eachTransport(t, func(sh shell) {
		sh.start("publish", "--queue", "jobs", "--existing", "hi").exits(ExitNotFound).says(`queue "jobs" does not exist`)
		sh.start("publish", "--queue", "jobs", "hi").exits(ExitOK).prints("").says(`created queue "jobs"`)
		sh.start("subscribe", "--queue", "jobs", "--count", "1").exits(ExitOK).prints("hi\n")
	})
}

func TestPublishLeavesAQueueAsItsOwnerMadeIt(t *testing.T) {
	eachTransport(t, func(sh shell) {
		topology := messaging.Topology{Queues: []messaging.Queue{{Name: "jobs", MaxLength: 50}}}
		if err := sh.connect().Admin().Declare(sh.Context(), topology); err != nil {
			sh.Fatal(err)
		}
		sh.ok("publish", "--queue", "jobs", "hi")
		sh.start("subscribe", "--queue", "jobs", "--count", "1").exits(ExitOK).prints("hi\n")
	})
}

func TestTopicThatReachesNobody(t *testing.T) {
	eachTransport(t, func(sh shell) {
		j := sh.feed("a\nb\n", "publish", "--topic", "news", "--json").exits(ExitOK).prints(`{"published":2,"unrouted":2}` + "\n")
		if n := strings.Count(j.stderr.String(), `warning: nobody subscribes to topic "news"`); n != 1 {
			sh.Errorf("%d warnings, want 1:\n%s", n, &j.stderr)
		}
		sh.start("publish", "--topic", "news", "--mandatory", "a").exits(ExitNotFound).says("nobody subscribes")
	})
}

func TestEveryByteSurvivesInJSON(t *testing.T) {
	body := "\xef\xbb\xbf\x00\xff\r\n\n"
	file := filepath.Join(t.TempDir(), "body")
	if err := os.WriteFile(file, []byte(body), 0o600); err != nil {
		t.Fatal(err)
	}
	eachTransport(t, func(sh shell) {
		sh.ok("publish", "-q", "jobs", "--file", file, "--key", "k\xff", "--name", "me", "--ttl", "1h", "--content-type", "a/b",
			"-H", "url=a=b,c:d", "-H", "Accept: */*", "-H", "empty=", "-H", "raw=\xfe")
		sh.feed("two\nlines\n", "publish", "-q", "jobs", "--file", "-").exits(ExitOK)
		sh.ok("publish", "-q", "jobs", "")
		got := records(sh, sh.ok("subscribe", "-q", "jobs", "-n", "3", "--json"))
		want := []record{{
			ID: got[0].ID, Queue: "jobs", Attempt: 1, From: "me", ContentType: "a/b", BinaryBody: []byte(body), BinaryKey: []byte("k\xff"),
			Headers: map[string]string{"url": "a=b,c:d", "Accept": "*/*", "empty": ""}, BinaryHeaders: map[string][]byte{"raw": {0xfe}},
		}, {ID: got[1].ID, Queue: "jobs", Attempt: 1, Body: "two\nlines\n"}, {ID: got[2].ID, Queue: "jobs", Attempt: 1}}
		if !reflect.DeepEqual(got, want) {
			sh.Errorf("got  %+v\nwant %+v", got, want)
		}
	})
}

func TestPublishSetsTheTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh, _ := onMemory(t)
		sh.ok("publish", "-q", "jobs", "--ttl", "1m", "stale")
		sh.ok("publish", "-q", "jobs", "--ttl", "1h", "fresh")
		time.Sleep(2 * time.Minute)
		sh.start("subscribe", "-q", "jobs", "--idle", "1s").exits(ExitOK).prints("fresh\n")
	})
}

func TestPublishToAnExchange(t *testing.T) {
	t.Parallel()
	for name, url := range map[string]func(testing.TB) string{"memory": brokertest.Memory, "rabbitmq": brokertest.RabbitMQ} {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t, url(t))
			sh.start("publish", "--exchange", "orders", "hi").exits(ExitNotFound).says(`exchange "orders" does not exist`)
			if err := sh.connect().Admin().Declare(t.Context(), messaging.Topology{
				Exchanges: []messaging.Exchange{{Name: "orders"}}, Queues: []messaging.Queue{{Name: "new"}},
				Bindings: []messaging.Binding{{Exchange: "orders", Queue: "new", RoutingKey: "order.created"}},
			}); err != nil {
				t.Fatal(err)
			}
			sh.ok("publish", "--exchange", "orders", "--routing-key", "order.created", "hi")
			if got := records(t, sh.ok("subscribe", "-q", "new", "--existing", "-n", "1", "--json"))[0]; got.RoutingKey != "order.created" || got.Body != "hi" {
				t.Errorf("got %+v", got)
			}
		})
	}
	newShell(t, brokertest.Realm(t)).start("publish", "--exchange", "orders", "hi").exits(ExitUsage).says("has no exchanges")
}

func TestManyLinesKeepTheirOrder(t *testing.T) {
	eachTransport(t, func(sh shell) {
		input := numbers(1, 2*maxBatchLines+500)
		sh.feed(input, "publish", "-q", "jobs", "--json").exits(ExitOK).prints(`{"published":2500,"unrouted":0}` + "\n")
		sh.start("subscribe", "-q", "jobs", "-n", "2500").exits(ExitOK).prints(input)
	})
}

func TestLinesAsPeopleSaveThem(t *testing.T) {
	for name, input := range map[string]string{
		"plain":            "a\n é\t\n",
		"CRLF":             "a\r\n é\t\r\n",
		"BOM":              "\xef\xbb\xbfa\r\n é\t\r\n",
		"no final newline": "a\n é\t",
		"empty lines":      "\na\n\r\n é\t\n\n",
		"blank lines":      "a\n  \n\t\r\n é\t\n ",
		"UTF-16LE":         "\xff\xfea\x00\r\x00\n\x00 \x00\xe9\x00\t\x00\r\x00\n\x00",
		"UTF-16BE":         "\xfe\xff\x00a\x00\n\x00 \x00\xe9\x00\t",
	} {
		t.Run(name, func(t *testing.T) {
			sh, broker := onMemory(t)
			sh.startIn(Env{Stdin: iotest.OneByteReader(strings.NewReader(input))}, "publish", "-q", "jobs").exits(ExitOK)
			if got, want := bodies(broker), []string{"a", " é\t"}; !slices.Equal(got, want) {
				t.Errorf("published %q, want %q", got, want)
			}
		})
	}
}

func TestWhatIsLeftOutIsMentioned(t *testing.T) {
	sh, _ := onMemory(t)
	sh.feed("a\n\n\n", "publish", "-q", "jobs").exits(ExitOK).says("skipped 2 blank lines")
	sh.feed("", "publish", "-q", "jobs").exits(ExitOK).says("nothing was published")
}

func TestSlowLinesDoNotWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh, broker := onMemory(t)
		stdin, typed := keyboard(t)
		j := sh.startIn(Env{Stdin: stdin}, "publish", "-q", "jobs")
		for i, text := range []string{"a\n", "b\nc", "\n"} {
			must(io.WriteString(typed, text))
			synctest.Wait() // no time passes
			if got := bodies(broker); !slices.Equal(got, []string{"a", "b", "c"}[:i+1]) {
				t.Errorf("after %q, published %q", text, got)
			}
		}
		typed.Close()
		j.exits(ExitOK)
	})
}

func TestLinesThatAreReadyShareABatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lines := readLines(t.Context(), strings.NewReader(numbers(1, maxBatchLines+7)))
		defer lines.stop()
		for _, want := range []int{maxBatchLines, 7, 0} {
			synctest.Wait()
			if got := len(lines.next(maxBatchLines)); got != want {
				t.Errorf("a batch of %d, want %d", got, want)
			}
		}
	})
}

func TestLinesUpToTheBodyLimit(t *testing.T) {
	t.Parallel()
	sh, broker := onMemory(t)
	largest := strings.Repeat("x", messaging.MaxBodySize)
	sh.feed("a\n"+largest+"\r\n"+largest+"y\nb\n", "publish", "-q", "jobs").exits(ExitUsage).
		says("line 3: it is larger than the 16 MiB", "published 2 messages", "not published: everything from line 3 on")
	if got := bodies(broker); !slices.Equal(got, []string{"a", largest}) {
		t.Errorf("published %.8q", got)
	}
	sh.feed(largest+"y", "publish", "-q", "jobs", "--file", "-").exits(ExitUsage).says("larger than the 16 MiB")
}

func TestALineCutShortIsNotPublished(t *testing.T) {
	sh, broker := onMemory(t)
	stdin := io.MultiReader(strings.NewReader("a\nhalf"), iotest.ErrReader(errors.New("disk error")))
	sh.startIn(Env{Stdin: stdin}, "publish", "-q", "jobs").exits(ExitFailure).says("line 2: disk error", "everything from line 2 on")
	if got := bodies(broker); !slices.Equal(got, []string{"a"}) {
		t.Errorf("published %q", got)
	}
}

func TestAnInterruptThatEndsTheInputFirstPublishesNoFragment(t *testing.T) {
	for _, args := range [][]string{{"publish", "-q", "jobs"}, {"publish", "-q", "jobs", "--file", "-"}} {
		synctest.Test(t, func(t *testing.T) {
			sh, broker := onMemory(t)
			j := sh.startIn(Env{Stdin: strings.NewReader("half")}, args...)
			synctest.Wait()
			j.stop().exits(ExitInterrupted)
			if got := bodies(broker); len(got) > 0 {
				t.Errorf("%q published %q", args, got)
			}
		})
	}
}

// failOneBatch publishes line 1, then lines 2 to 6 in a batch that begins with
// these failures. Line 3 is empty.
func failOneBatch(sh shell, broker *memory.Broker, failures []error) *job {
	stdin, typed := keyboard(sh.T)
	// The lines gather while the command is stuck on its note about line 1.
	notes, noted := io.Pipe()
	j := sh.startIn(Env{Stdin: stdin, Stderr: noted}, "publish", "-t", "news", "--json")
	must(io.WriteString(typed, "1\n2\n\n4\n5\n6\n"))
	synctest.Wait()
	for _, err := range failures {
		broker.RefuseNext(err)
	}
	go func() { _, _ = io.Copy(&j.stderr, notes) }()
	<-j.done
	synctest.Wait()
	noted.Close()
	return j
}

func TestFailureNamesTheLines(t *testing.T) {
	refusal := errors.New("refused")
	for _, c := range []struct {
		failures   []error
		code       int
		text, json string
	}{
		{[]error{refusal, refusal}, ExitFailure, "not published: lines 2, 4, and everything from line 7 on",
			`{"published":3,"unrouted":3,"refused_lines":[2,4],"unconfirmed_lines":[],"resume_at_line":7}`},
		{[]error{refusal, refusal, refusal, refusal}, ExitFailure, "not published: line 2, and everything from line 4 on",
			`{"published":1,"unrouted":1,"refused_lines":[2],"unconfirmed_lines":[],"resume_at_line":4}`},
		{[]error{refusal, messaging.ErrUnconfirmed, messaging.ErrUnconfirmed}, ExitUnconfirmed, "may or may not have been published: lines 4-5",
			`{"published":2,"unrouted":2,"refused_lines":[2],"unconfirmed_lines":[4,5],"resume_at_line":7}`},
	} {
		synctest.Test(t, func(t *testing.T) {
			sh, broker := onMemory(t)
			j := failOneBatch(sh, broker, c.failures)
			j.exits(c.code).says(c.text).prints(c.json + "\n")
		})
	}
}

func TestInterruptPublishesTheLinesThatWereRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh, broker := onMemory(t)
		stdin, typed := keyboard(t)
		broker.Block()
		j := sh.startIn(Env{Stdin: stdin}, "publish", "-q", "jobs")
		must(io.WriteString(typed, "a\nb\nc\nhalf"))
		synctest.Wait()
		j.stop().says("interrupt again to exit at once")
		broker.Unblock()
		j.exits(ExitInterrupted).says("not published: everything from line 4 on")
		if got := bodies(broker); !slices.Equal(got, []string{"a", "b", "c"}) {
			t.Errorf("published %q", got)
		}
	})
}

func TestPublishGivesUpOnABlockedBroker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh, broker := onMemory(t)
		broker.Block()
		j := sh.startIn(Env{StderrTerminal: true}, "publish", "-q", "jobs", "--timeout", "5s", "hi").exits(ExitUnavailable)
		j.says("blocked by the broker", "waiting for the broker to confirm (4s)"+eraseLine)
		if said := sh.start("publish", "-q", "jobs", "hi").exits(ExitUnavailable).stderr.String(); strings.Contains(said, "waiting") {
			t.Errorf("progress with no terminal: %q", said)
		}
	})
}
