package conformance

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
)

var reportCases = []testCase{
	{reporting, "OutageAndRecoveryAreReported", func(s *scene) {
		c := s.connect()
		c.event(messaging.EventConnected)
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		s.equal("the event's Queue", c.event(messaging.EventSubscribed).Queue, tp.Queue())
		c.network.Down()
		s.equal("the disconnection has no cause", c.event(messaging.EventDisconnected).Err == nil, false)
		s.equal("the failure to connect has no cause", c.event(messaging.EventConnectFailed).Err == nil, false)
		c.network.Restore()
		recovery := []messaging.EventKind{messaging.EventConnected, messaging.EventSubscribed} // from two goroutines
		for len(recovery) > 0 {
			e := take(s, c.events, fmt.Sprint("the events ", recovery))
			recovery = slices.DeleteFunc(recovery, func(kind messaging.EventKind) bool { return kind == e.Kind })
		}
	}},
	{reporting, "GoodRunReportsNoFailure", func(s *scene) {
		c := s.connect()
		tp := c.named("me").subscribe(subConfig{Topic: s.topic("a")})
		c.expectNoMore(tp)
		c.close()
		for _, e := range c.events.all() {
			s.ok("a run with no fault, by the event "+e.Kind.String()+",", e.Err)
		}
		c.expectNoEvent(messaging.EventDisconnected)
	}},
	{reporting, "HandlersErrorIsReported", func(s *scene) {
		s.fails("the event", reportOf(s, messaging.EventHandlerFailed, subConfig{}, always(messaging.Requeue, errBoom)), errBoom)
	}},
	{reporting, "PanicIsReported", func(s *scene) {
		s.mentions("the event", reportOf(s, messaging.EventHandlerFailed, subConfig{}, panics).Error(), errBoom.Error())
	}},
	{reporting, "AckTimeoutIsReported", func(s *scene) {
		s.mentions("the event", reportOf(s, messaging.EventHandlerFailed, subConfig{AckTimeout: brief}, acksWhenCancelled).Error(), "timeout")
	}},
	{reporting, "DeadLetterIsReported", func(s *scene) {
		s.fails("the event", reportOf(s, messaging.EventDeadLettered, subConfig{}, always(messaging.Drop, errBoom)), errBoom)
	}},
	{reporting, "LoggerHearsEventsAndNoSecret", func(s *scene) {
		core, logs := observer.New(zap.DebugLevel)
		c := s.connectWithin(s.ctx, func(cfg *transport.Config) { cfg.Logger = zap.New(core) })
		c.handle(subConfig{Queue: c.newQueue("a"), Retry: never}, always(messaging.Requeue, errBoom))
		c.event(messaging.EventHandlerFailed)
		c.goDown()
		texts := []string{fmt.Sprint(c.conn.Health()), fmt.Sprint(c.pub.Publish(s.briefly(), onTopic(s.topic("a"), "a")))}
		c.event(messaging.EventConnectFailed)
		c.comeBack()
		c.close()

		var log strings.Builder
		for _, entry := range logs.All() {
			fmt.Fprintln(&log, entry.Message, entry.ContextMap())
		}
		for _, e := range c.events.all() {
			s.mentions("the log", log.String(), e.Kind.String())
		}
		s.mentions("the log", log.String(), errBoom.Error())
		s.noSecretOf(s.h.Config.URL, append(texts, log.String())...)
	}},
	{reporting, "RefusedOpenRepeatsNoSecret", func(s *scene) {
		scheme, _, _ := strings.Cut(strings.TrimSpace(s.h.Config.URL), "://")
		const secret = "s3cr3t-w0rd"
		// Neither URL parses, so neither is dialled.
		for _, rest := range []string{"user:" + secret + "%zz@[::1", "user:" + secret + "@127.0.0.1:port/%zz?%zz"} {
			events, err := s.tryOpen(scheme + "://" + rest)
			s.fails("Open with a malformed URL", err, messaging.ErrInvalid)
			s.noSecret(secret, fmt.Sprint(events, err))
		}
		if s.h.RefusedURL != "" {
			events, err := s.tryOpen(s.h.RefusedURL)
			s.noSecretOf(s.h.RefusedURL, fmt.Sprint(events, err))
		}
	}},
	{reporting, "StatsCountEachOutcome", func(s *scene) {
		c := s.connect()
		queue := c.newQueue("ack", "requeue", "drop", "panic", "pending")
		tp := c.handle(subConfig{Queue: queue, Retry: never}, func(ctx context.Context, d *delivery) (status, error) {
			if string(d.Body) == "panic" {
				return panics(ctx, d)
			}
			return map[string]status{"requeue": messaging.Requeue, "drop": messaging.Drop, "pending": messaging.Pending}[string(d.Body)], nil
		})
		tp.expectStats(messaging.Stats{Delivered: 5, Acked: 1, Retried: 2, DeadLettered: 1, Panics: 1, InFlight: 1})
		tp.await("pending")[0].ack()
		tp.expectStats(messaging.Stats{Delivered: 5, Acked: 2, Retried: 2, DeadLettered: 1, Panics: 1})
	}},
	{reporting, "StatsCountTimeouts", func(s *scene) {
		c := s.connect()
		tp := c.handle(subConfig{Queue: c.newQueue("a"), AckTimeout: brief, Retry: never}, acksWhenCancelled)
		tp.expectStats(messaging.Stats{Delivered: 1, Retried: 1, TimedOut: 1})
	}},
	{reporting, "StatsCarryOnAcrossAnOutage", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a")})
		tp.expect("a")
		c.bounce()
		tp.one("a").ack()
		tp.expectStats(messaging.Stats{Delivered: 2, Acked: 1})
	}},

	{refusing, "UnknownURLParameterIsRefused", func(s *scene) {
		separator := "?"
		if strings.Contains(s.h.Config.URL, "?") {
			separator = "&"
		}
		_, err := s.tryOpen(strings.TrimSpace(s.h.Config.URL) + separator + "no_such_parameter=1")
		s.fails("Open", err, messaging.ErrInvalid)
		s.mentions("the error", err.Error(), "no_such_parameter")
	}},
	{refusing, "MandatoryWithNoConfirmIsRefused", withMandatory(func(s *scene) {
		s.fails("Publisher", errOf(s.connect().conn.Publisher(s.ctx, pubConfig{Mandatory: true, NoConfirm: true})), messaging.ErrInvalid)
	})},
	{refusing, "UnknownNativeIsRefused", withNative(func(s *scene) {
		type nobodys struct{}
		c := s.connect()
		queue := c.newQueue()
		err := c.try(message{Queue: queue, Native: nobodys{}})
		if !errors.Is(err, messaging.ErrInvalid) && !errors.Is(err, messaging.ErrUnsupported) {
			s.ok("Publish", err)
			s.equal("a Native that was accepted", c.subscribe(subConfig{Queue: queue}).next().Native, nobodys{})
		}
	})},
	{refusing, "SenselessSubscriptionIsRefused", func(s *scene) {
		c, queue, topic := s.connect(), s.name("q"), s.topic("a")
		for what, cfg := range map[string]subConfig{
			"nothing selected":       {},
			"a Group alone":          {Group: "g"},
			"a Group and a Queue":    {Group: "g", Queue: queue, Topic: topic},
			"Existing with no Queue": {Existing: true, Topic: topic},
			"Existing with a Topic":  {Existing: true, Queue: queue, Topic: topic},
			"negative Concurrency":   {Queue: queue, Concurrency: -1},
			"negative Prefetch":      {Queue: queue, Prefetch: -1},
			"Prefetch above 65535":   {Queue: queue, Prefetch: 65536},
			"negative AckTimeout":    {Queue: queue, AckTimeout: -1},
			"negative Delay":         {Queue: queue, Retry: messaging.RetryPolicy{Delay: -1}},
			"MaxAttempts below -1":   {Queue: queue, Retry: messaging.RetryPolicy{MaxAttempts: -2}},
			"Backoff below 1":        {Queue: queue, Retry: messaging.RetryPolicy{Backoff: 0.5}},
		} {
			s.fails("Subscribe with "+what, c.trySubscribe(cfg), messaging.ErrInvalid)
		}
		s.fails("Subscribe with no handler", errOf(c.cons.Subscribe(s.ctx, subConfig{Queue: queue}, nil)), messaging.ErrInvalid)
		s.refused("Publish to the queue of refused subscriptions", c.try(onQueue(queue, "a")), messaging.ErrNoRoute)
	}},
	{refusing, "NoAckWarnsThatRetryHasNoEffect", func(s *scene) {
		c := s.connect()
		c.subscribe(subConfig{Queue: s.queue("q"), NoAck: true, Retry: soon})
		s.mentions("the warning", fmt.Sprint(c.event(messaging.EventWarning).Err), "Retry")
	}},
	{refusing, "SenselessSetupIsRefused", func(s *scene) {
		c, ignore := s.connect(), func(bool) {}
		for what, err := range map[string]error{
			"a publisher's MaxAttempts below -1": errOf(c.conn.Publisher(s.ctx, pubConfig{MaxAttempts: -2})),
			"a negative RPC Timeout":             errOf(c.conn.RPC(s.ctx, messaging.RPCConfig{Timeout: -1})),
			"a Watch with no role":               errOf(c.conn.Watch(s.ctx, 0, s.name("me"), ignore)),
			"a Watch with no name":               errOf(c.conn.Watch(s.ctx, messaging.RoleConsumer, "", ignore)),
			"a Watch with no function":           errOf(c.conn.Watch(s.ctx, messaging.RoleConsumer, s.name("me"), nil)),
			"declaring an unnamed queue":         c.admin.Declare(s.ctx, queueOnly(messaging.Queue{})),
			"a negative MaxLength":               c.admin.Declare(s.ctx, queueOnly(messaging.Queue{Name: s.name("q"), MaxLength: -1})),
		} {
			s.fails(what, err, messaging.ErrInvalid)
		}
	}},
}

// reportOf returns the error in the event that h's handling of a message causes.
func reportOf(s *scene, kind messaging.EventKind, cfg subConfig, h messaging.Handler) error {
	s.t.Helper()
	c := s.connect()
	cfg.Queue, cfg.Retry = c.newQueue("a"), never
	id := c.handle(cfg, h).one("a").ID
	e := c.event(kind)
	s.equal("the event's Queue", e.Queue, cfg.Queue)
	s.equal("the event's MessageID", e.MessageID, id)
	s.equal("the event has no cause", e.Err == nil, false)
	return e.Err
}

// noSecretOf looks in texts for a URL's password, or its lone token.
func (s *scene) noSecretOf(rawURL string, texts ...string) {
	s.t.Helper()
	u, err := url.Parse(strings.TrimSpace(rawURL))
	if err != nil || u.User == nil {
		return
	}
	secret, hasPassword := u.User.Password()
	switch {
	case !hasPassword:
		secret = u.User.Username()
	case secret == u.User.Username():
		secret = u.User.String() // the user's name is no secret
	}
	s.noSecret(secret, strings.Join(texts, "\n"))
}

func (s *scene) noSecret(secret, text string) {
	s.t.Helper()
	if secret != "" && strings.Contains(text, secret) {
		s.fatalf("a secret of the URL is in: %s", strings.ReplaceAll(text, secret, "<the secret>"))
	}
}
