package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A brokenDriver is the memory driver with one fault.
type brokenDriver struct {
	name   string
	breaks promise
	// inModel says that the fault lies in what the model test does too.
	inModel bool
	make    func(t *testing.T) alteration
}

func stateless(a alteration) func(*testing.T) alteration {
	return func(*testing.T) alteration { return a }
}

var brokenDrivers = []brokenDriver{
	{"ConfirmsEarly", confirmed, true, confirmsEarly},
	{"LosesOneInTen", atLeastOnce, true, stateless(losesOneInTen)},
	{"HidesNoRoute", isolated, true, stateless(mappingErrors(func(err error) error {
		if errors.Is(err, messaging.ErrNoRoute) {
			return nil
		}
		return err
	}))},
	{"FailsAWholeBatch", isolated, true, stateless(mappingErrors(func(err error) error {
		if batch, ok := errors.AsType[*messaging.BatchError](err); ok {
			return batch.Unwrap()[0]
		}
		return err
	}))},
	{"PretendsThatItsLinkIsUp", waiting, false, stateless(alteration{link: func(l fullLink) driver.Link { return undyingLink{l} }})},
	{"SharesBuffers", payload, false, sharesBuffers},
	{"ReusesItsReadBuffer", payload, false, stateless(reusesItsReadBuffer)},
	{"TreatsBodiesAsText", payload, false, stateless(sending(func(m *driver.Outbound) { m.Body = []byte(strings.ToValidUTF8(string(m.Body), "?")) }))},
	{"SplitsTopicsAtDots", atLeastOnce, false, stateless(sending(func(m *driver.Outbound) { m.Topic = strings.ReplaceAll(m.Topic, ".", "/") }))},
	{"IgnoresFrom", atLeastOnce, false, stateless(alteration{consume: func(src *driver.Source) { src.From = "" }})},
	{"NeedsALevelForHash", atLeastOnce, true, stateless(alteration{consume: func(src *driver.Source) { src.Pattern = strings.Replace(src.Pattern, "#", "+/#", 1) }})},
	{"KeepsTemporaryQueues", durability, false, stateless(alteration{remove: func(context.Context, driver.Link, driver.Source) error { return nil }})},
	{"DeletesQueuesAtClose", durability, true, stateless(deletesQueuesAtClose)},
	{"Duplicates", sharing, true, stateless(alteration{send: func(ctx context.Context, l driver.Link, b *driver.Batch) error {
		_ = l.Send(ctx, b)
		return l.Send(ctx, b)
	}})},
	{"IgnoresPrefetch", sharing, true, stateless(alteration{consume: func(src *driver.Source) { src.Prefetch = 1000 }})},
	{"Reorders", ordering, true, stateless(reorders)},
	{"ForgetsKeys", ordering, false, stateless(receiving(func(in *driver.Inbound) { in.Key = "" }))},
	{"AcksCumulatively", settling, true, stateless(acksCumulatively)},
	{"AcksRetries", settling, true, stateless(settlingAs(replacing(driver.Retry, driver.Ack)))},
	{"ForgetsAttempts", retrying, true, stateless(receiving(func(in *driver.Inbound) { in.Attempt = 1 }))},
	{"RetriesAtOnce", retrying, false, stateless(settlingAs(func(s *driver.Settlement) { s.Delay = time.Millisecond }))},
	{"RetriesLoseTheirHeaders", retrying, false, stateless(receiving(func(in *driver.Inbound) {
		if in.Attempt > 1 {
			in.Headers = nil
		}
	}))},
	{"DropsDeadLetters", deadLetters, true, stateless(settlingAs(replacing(driver.Dead, driver.Ack)))},
	{"ListingRemovesDeadLetters", deadLetters, false, stateless(alteration{link: func(l fullLink) driver.Link { return destructiveLister{l} }})},
	{"CountsALostLinkAsAnAttempt", attempts, true, stateless(receiving(func(in *driver.Inbound) {
		if in.Redelivered {
			in.Attempt++
		}
	}))},
	{"IgnoresTTL", fidelity, false, stateless(sending(func(m *driver.Outbound) { m.Expires = time.Time{} }))},
	{"AddsAnAddress", fidelity, false, stateless(receiving(func(in *driver.Inbound) { in.RoutingKey = in.Topic }))},
	{"LetsNamesCollide", uniqueNames, false, stateless(alteration{claim: func(string) string { return rand.Text() }})},
	{"NeverReportsOffline", presence, false, stateless(alteration{watch: func(f func(bool)) func(bool) {
		var wasOnline atomic.Bool
		return func(online bool) {
			wasOnline.CompareAndSwap(false, online)
			f(wasOnline.Load())
		}
	}})},
	{"LosesRemoteErrors", calls, false, stateless(sending(func(m *driver.Outbound) { m.Failure = nil }))},
	{"UnmarksCalls", calls, false, stateless(sending(func(m *driver.Outbound) { m.Call = false }))},
	{"HidesThatAStreamEnded", reconnecting, false, stateless(alteration{link: func(l fullLink) driver.Link { return deafLink{l} }})},
	{"AcksOnHandBack", draining, true, stateless(acksOnHandBack)},
	{"LeaksAGoroutine", draining, false, func(t *testing.T) alteration {
		return wrapping(func(*alteredStream, driver.Link) { go func() { <-t.Context().Done() }() })
	}},
	{"LeaksASocket", draining, false, stateless(alteration{network: func(n Network) Network { return neverEmpty{n} }})},
	{"HangsInClose", draining, false, func(t *testing.T) alteration {
		return wrapping(func(s *alteredStream, _ driver.Link) {
			s.close = func(ctx context.Context) error {
				<-t.Context().Done()
				return s.Stream.Close(ctx)
			}
		})
	}},
	{"CriesWolf", reporting, false, stateless(alteration{connected: func(l driver.LinkListener) { l.Warn(errBoom) }})},
	{"IgnoresPassive", refusing, false, stateless(alteration{link: func(l fullLink) driver.Link { return activeDeclarer{l} }})},
}

func TestSuiteCatchesBrokenDrivers(t *testing.T) {
	for _, broken := range brokenDrivers {
		t.Run(broken.name, func(t *testing.T) {
			cases := slices.DeleteFunc(sharedCases(), func(c testCase) bool { return c.promise != broken.breaks })
			if verdict := firstFailure(t, broken, cases); !strings.Contains(verdict, broken.breaks.String()+" is broken") {
				t.Errorf("the verdict is %q; want one that names %v", verdict, broken.breaks)
			}
		})
	}
}

func TestModelCatchesBrokenDrivers(t *testing.T) {
	for _, broken := range brokenDrivers {
		if !broken.inModel {
			continue
		}
		t.Run(broken.name, func(t *testing.T) {
			verdict := firstFailure(t, broken, modelCases(defaultSeeds))
			for _, want := range []string{"promise ", "The steps of seed ", "\nsubscribe s1 "} {
				if !strings.Contains(verdict, want) {
					t.Errorf("the verdict is %q; want it to hold %q", verdict, want)
				}
			}
		})
	}
}

// firstFailure runs cases on a broken driver until one fails, and returns what
// it said. Time is fake, so waiting in vain costs nothing.
func firstFailure(t *testing.T, broken brokenDriver, cases []testCase) string {
	for _, c := range cases {
		var outcome *jury
		synctest.Test(t, func(t *testing.T) {
			outcome = &jury{TB: t}
			h := broken.make(t).apply(memoryHarness(t))
			var running sync.WaitGroup
			running.Go(func() { c.run(outcome, h) })
			running.Wait()
		})
		if outcome.Failed() {
			headline, _, _ := strings.Cut(outcome.verdict, "\n")
			t.Logf("%v: %s", c, headline)
			return outcome.verdict
		}
	}
	return ""
}

// A jury keeps a case's failure from the test that expects it.
type jury struct {
	testing.TB
	verdict string
}

func (j *jury) Failed() bool                      { return j.verdict != "" }
func (j *jury) Errorf(format string, args ...any) { j.verdict += fmt.Sprintf(format, args...) }

func (j *jury) Fatal(args ...any) {
	j.verdict += fmt.Sprint(args...)
	runtime.Goexit()
}

// confirmsEarly returns from Send while the batch is still in its buffer.
func confirmsEarly(t *testing.T) alteration {
	var writing sync.WaitGroup
	t.Cleanup(writing.Wait)
	return alteration{send: func(_ context.Context, l driver.Link, b *driver.Batch) error {
		buffered := cloneBatch(b)
		writing.Go(func() {
			time.Sleep(time.Millisecond)
			_ = l.Send(context.Background(), buffered)
		})
		return nil
	}}
}

// sharesBuffers gives all who receive a message the same bytes.
func sharesBuffers(*testing.T) alteration {
	var bodies sync.Map
	return receiving(func(in *driver.Inbound) {
		shared, _ := bodies.LoadOrStore(in.ID, in.Body)
		in.Body = shared.([]byte)
	})
}

var reusesItsReadBuffer = wrapping(func(s *alteredStream, _ driver.Link) {
	var buffer []byte
	s.next = func(in *driver.Inbound) bool {
		ok := s.Stream.Next(in)
		if ok && len(in.Body) == len(buffer) {
			copy(buffer, in.Body)
			in.Body = buffer
		} else if ok {
			buffer = in.Body
		}
		return ok
	}
})

var losesOneInTen = wrapping(func(s *alteredStream, _ driver.Link) {
	received := 0
	s.next = func(in *driver.Inbound) bool {
		if !s.Stream.Next(in) {
			return false
		}
		if received++; received%10 != 0 {
			return true
		}
		s.Stream.Settle(driver.Settlement{Tag: in.Tag})
		*in = driver.Inbound{}
		return s.next(in)
	}
})

var reorders = alteration{send: func(ctx context.Context, l driver.Link, b *driver.Batch) error {
	reversed := cloneBatch(b)
	slices.Reverse(reversed.Messages)
	err := l.Send(ctx, reversed)
	if batch, ok := errors.AsType[*messaging.BatchError](err); ok {
		slices.Reverse(batch.Errs)
	}
	return err
}}

var deletesQueuesAtClose = wrapping(func(s *alteredStream, l driver.Link) {
	s.close = func(ctx context.Context) error {
		defer l.(driver.Admin).DeleteQueue(ctx, s.Queue()) //nolint:errcheck // it fails only on a lost link
		return s.Stream.Close(ctx)
	}
})

// acksCumulatively lets an Ack settle every earlier delivery too.
var acksCumulatively = wrapping(func(s *alteredStream, _ driver.Link) {
	open := track(s)
	s.settle = func(st driver.Settlement) {
		for _, tag := range open.take(func(tag uint64) bool { return tag == st.Tag || tag < st.Tag && st.Outcome == driver.Ack }) {
			st.Tag = tag
			s.Stream.Settle(st)
		}
	}
})

// acksOnHandBack acknowledges what it should hand back.
var acksOnHandBack = wrapping(func(s *alteredStream, _ driver.Link) {
	open := track(s)
	s.settle = func(st driver.Settlement) {
		open.take(func(tag uint64) bool { return tag == st.Tag })
		s.Stream.Settle(st)
	}
	s.close = func(ctx context.Context) error {
		for s.next(new(driver.Inbound)) {
			continue
		}
		for _, tag := range open.take(func(uint64) bool { return true }) {
			s.Stream.Settle(driver.Settlement{Tag: tag})
		}
		return s.Stream.Close(ctx)
	}
})

// openTags are the tags that a stream has delivered, and nobody has taken.
type openTags struct {
	mu   sync.Mutex
	tags []uint64
}

func track(s *alteredStream) *openTags {
	open := new(openTags)
	s.next = func(in *driver.Inbound) bool {
		open.mu.Lock()
		defer open.mu.Unlock()
		ok := s.Stream.Next(in)
		if ok {
			open.tags = append(open.tags, in.Tag)
		}
		return ok
	}
	return open
}

func (o *openTags) take(wanted func(uint64) bool) (taken []uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.tags = slices.DeleteFunc(o.tags, func(tag uint64) bool {
		if wanted(tag) {
			taken = append(taken, tag)
		}
		return wanted(tag)
	})
	return taken
}

func mappingErrors(change func(error) error) alteration {
	return alteration{send: func(ctx context.Context, l driver.Link, b *driver.Batch) error { return change(l.Send(ctx, b)) }}
}

func replacing(from, to driver.Outcome) func(*driver.Settlement) {
	return func(s *driver.Settlement) {
		if s.Outcome == from {
			s.Outcome = to
		}
	}
}

type destructiveLister struct{ fullLink }

func (l destructiveLister) DeadLetters(ctx context.Context, queue string, limit int) ([]messaging.DeadLetter, error) {
	letters, err := l.fullLink.DeadLetters(ctx, queue, limit)
	if err != nil || len(letters) == 0 {
		return letters, err
	}
	return letters, errOf(l.Discard(ctx, queue))
}

type neverEmpty struct{ Network }

func (neverEmpty) Links() int { return 1 }

type undyingLink struct{ fullLink }

func (undyingLink) Done() <-chan struct{} { return nil }

type deafLink struct{ fullLink }

func (l deafLink) Consume(ctx context.Context, src driver.Source, listener driver.StreamListener) (driver.Stream, error) {
	return l.fullLink.Consume(ctx, src, deafListener{listener})
}

type deafListener struct{ driver.StreamListener }

func (deafListener) Ended(error) {}

type activeDeclarer struct{ fullLink }

func (l activeDeclarer) Declare(ctx context.Context, t messaging.Topology) (string, error) {
	t.Queues = slices.Clone(t.Queues)
	for i := range t.Queues {
		t.Queues[i].Passive = false
	}
	return l.fullLink.Declare(ctx, t)
}
