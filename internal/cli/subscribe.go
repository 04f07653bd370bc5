package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/ferrymq/ferry/messaging"
)

const (
	subscribePrefetch = 256
	// parentPrefetch is how many messages may lie unread in a pipe: see handoff.
	parentPrefetch = 1024
)

type subscribeFlags struct {
	config  messaging.SubscriptionConfig
	name    string
	count   positiveInt
	idle    positiveDuration
	reply   string
	replies bool
}

func (a *app) subscribeCommand() *cobra.Command {
	var f subscribeFlags
	cmd := &cobra.Command{
		Use:     "subscribe (--queue NAME | --topic PATTERN)",
		Aliases: []string{"sub"}, SuggestFor: []string{"consume", "receive", "listen", "tail"},
		Short: "Print messages as they arrive",
		Long: `Print messages as they arrive, until interrupted.

A message is acknowledged, and so leaves its queue, once it is written out. What
is not written goes back to the queue with no attempt used up.

A terminal gets each message's properties, headers and escaped body. A file or a
pipe gets the body and a line break; use --json if bodies may hold line breaks.

In a pattern "+" is one level, and a final "#" is all the rest.`,
		Example: `  ferry subscribe --queue jobs --count 10
  ferry subscribe --topic 'weather/#' --json | jq .body
  ferry subscribe --topic 'orders/+' --group billing
  ferry subscribe --topic 'orders/+' --durable --name audit
  ferry subscribe --queue jobs --idle 2s --json > jobs.ndjson`,
		Args: func(cmd *cobra.Command, args []string) error {
			if err := noArguments(cmd, args); err != nil {
				return fmt.Errorf("%w; put --queue or --topic before an address", err)
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			f.replies = cmd.Flags().Changed("reply")
			return a.subscribe(cmd.Context(), f)
		},
	}
	flags, c := cmd.Flags(), &f.config
	flags.SortFlags = false
	flags.StringVarP(&c.Queue, "queue", "q", "", "consume the work queue with this `NAME`, creating it if need be")
	flags.StringVarP(&c.Topic, "topic", "t", "", "receive the topics that match this `PATTERN`")
	flags.StringVar(&c.From, "from", "", "receive only the topic messages of the publisher with this `NAME`")
	flags.StringVar(&c.Group, "group", "", "share the messages within the group with this `NAME`")
	flags.BoolVar(&c.Durable, "durable", false, "keep collecting between runs; needs --name")
	flags.StringVar(&f.name, "name", "", "this consumer's `NAME`, which no other may have meanwhile")
	flags.BoolVar(&c.Existing, "existing", false, "the queue is someone else's: create nothing")
	flags.VarP(&f.count, "count", "n", "stop after this many messages")
	flags.Var(&f.idle, "idle", "stop once no message has come for this long")
	flags.StringVar(&f.reply, "reply", "", "answer calls with this `BODY`, in place of an empty one")
	allowEmpty(cmd, "reply")
	return cmd
}

func (f subscribeFlags) check() error {
	c := f.config
	selects := c.Topic != "" || c.From != ""
	switch {
	case c.Existing && (c.Queue == "" || selects):
		return usagef("--existing binds nothing, so it needs --queue, and takes no --topic or --from")
	case c.Queue == "" && !selects:
		return usagef("say what to receive, with --queue, --topic or --from; --topic '#' is every topic")
	case c.Queue != "" && c.Group != "":
		return usagef("--group is for --topic; the consumers of a --queue share it already")
	case c.Durable && c.Queue == "" && c.Group == "" && f.name == "":
		return usagef("--durable needs --name, by which the next run finds its messages")
	}
	return nil
}

func (a *app) subscribe(ctx context.Context, f subscribeFlags) error {
	if err := f.check(); err != nil {
		return err
	}
	output, prefetch := newHandoff(a.Stdout), subscribePrefetch
	if output.toParent() {
		prefetch = parentPrefetch
	}
	f.config.Prefetch = min(cmp.Or(int(f.count), prefetch), prefetch)
	return a.withBroker(ctx, func(s session) error {
		p := &printer{app: a, flags: f, output: output, subscribed: make(chan struct{}), stopped: make(chan struct{})}
		if err := p.start(ctx, s); err != nil {
			return err
		}
		if isRegularFile(a.Stdout) { // a pipe's reader may be writing to the terminal
			defer a.progress(func() string { return "received " + plural(p.written.Load(), "message") })()
		}
		return p.wait(ctx, s)
	})
}

func isRegularFile(stream any) bool {
	f, ok := stream.(*os.File)
	if !ok {
		return false
	}
	info, err := f.Stat()
	return err == nil && info.Mode().IsRegular()
}

// A printer is one run of the subscribe command.
type printer struct {
	*app
	flags  subscribeFlags
	output *handoff

	subscription messaging.Subscription
	subscribed   chan struct{} // closed once subscription is set
	stopped      chan struct{} // closed once the handler has closed it
	failure      error         // why it did, unless the count is reached

	written  atomic.Int64
	activity atomic.Int64 // odd while a message is being written
}

func (p *printer) start(ctx context.Context, s session) error {
	ctx, cancel := p.bounded(ctx)
	defer cancel()
	consumer, err := s.Consumer(ctx, messaging.ConsumerConfig{Name: p.flags.name})
	if errors.Is(err, messaging.ErrNameTaken) {
		return explain(err, "choose another --name; to share messages with that consumer, give both a --group and no --name")
	} else if err != nil {
		return err
	}
	if p.subscription, err = consumer.Subscribe(ctx, p.flags.config, p.handle); err != nil {
		if p.flags.config.Existing {
			return rewordNotFound(err, p.flags.config.Queue, s)
		}
		return err
	}
	source := fmt.Sprintf("queue %q", p.subscription.Queue())
	if c := p.flags.config; c.Queue == "" {
		topic := fmt.Sprintf("topic %q", cmp.Or(c.Topic, "#"))
		if c.Durable || c.Group != "" {
			topic += " through " + source
		}
		source = topic
	}
	p.notef("subscribed to %s on %s", source, s.address)
	close(p.subscribed)
	return nil
}

func (p *printer) handle(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
	<-p.subscribed
	p.activity.Add(1)
	defer p.activity.Add(1)
	status, err := p.output.write(ctx, d, p.render(d))
	if err != nil {
		if ctx.Err() == nil { // otherwise the drain, or a caller, has given up on the reader
			p.stop(ctx, outputError(err))
		}
		return messaging.Requeue, messaging.ErrClosed // while closing, that uses up no attempt
	}
	if p.flags.replies && d.ReplyTo != "" {
		if err := d.Reply(ctx, messaging.Message{Body: []byte(p.flags.reply)}); err != nil {
			p.warnf("%s", describe(err))
		}
	}
	if p.written.Add(1) == int64(p.flags.count) {
		p.stop(ctx, nil)
	}
	return status, nil
}

// stop makes the message in hand the last.
func (p *printer) stop(handlerCtx context.Context, why error) {
	_ = p.subscription.Close(handlerCtx) // from its own handler it only starts the drain
	p.failure = why
	close(p.stopped)
}

func (p *printer) render(d *messaging.Delivery) []byte {
	v := view{d.Message, object{{"from", d.From}, {"attempt", d.Attempt}, {"redelivered", d.Redelivered}}}
	switch {
	case p.json:
		return v.jsonLine()
	case p.StdoutTerminal:
		return v.readable()
	}
	return append(d.Body, '\n')
}

// wait returns once the subscription is over and drained.
func (p *printer) wait(ctx context.Context, s session) error {
	why := p.awaitEnd(ctx, s)
	closing, cancel := p.uninterrupted(ctx)
	defer cancel()
	if p.output.end() {
		cancel() // so that Close hands them back, and does not wait for them
		_ = p.subscription.Close(closing)
		return outputError(syscall.EPIPE)
	}
	closeErr := p.subscription.Close(closing)
	select {
	case <-p.stopped:
		return cmp.Or(p.failure, closeErr)
	default:
	}
	idle := errors.Is(why, errIdle)
	if why != nil && !idle {
		return why
	}
	if err := cmp.Or(p.subscription.Err(), closeErr); err != nil || p.flags.count == 0 {
		return err
	}
	got := fmt.Sprintf("%d of %s", p.written.Load(), plural(int(p.flags.count), "message"))
	if idle {
		return fmt.Errorf("only %s came before %w", got, errIdle)
	}
	return fmt.Errorf("%w after %s", context.Canceled, got)
}

var errIdle = errors.New("--idle ran out")

// awaitEnd returns nil at an interrupt or the subscription's end, or else why
// there is no more to wait for. Time spent on a slow reader or on a lost link
// is not idle.
func (p *printer) awaitEnd(ctx context.Context, s session) error {
	const looksPerIdle = 10
	var look, lookAtPipe <-chan time.Time
	if p.flags.idle > 0 {
		look = time.Tick(max(time.Duration(p.flags.idle)/looksPerIdle, time.Millisecond))
	}
	if p.output.pipe != nil {
		lookAtPipe = time.Tick(100 * time.Millisecond)
	}
	for seen, quietLooks := int64(0), 0; quietLooks < looksPerIdle; {
		select {
		case <-ctx.Done():
			return nil
		case <-p.subscription.Done():
			return nil
		case <-p.stopped:
			return nil
		case err := <-s.shutOut:
			return explain(fmt.Errorf("the broker no longer admits this connection: %w", err), "run the command again with credentials that it accepts")
		case <-lookAtPipe:
			if p.output.acknowledgeRead(); p.output.abandoned() {
				return outputError(syscall.EPIPE)
			}
		case <-look:
			quietLooks++
			now, health := p.activity.Load(), s.Health()
			writing := now != seen || now%2 == 1 || p.output.acknowledgeRead() == p.flags.config.Prefetch
			if writing || health != nil && !errors.Is(health, messaging.ErrBlocked) {
				seen, quietLooks = now, 0
			}
		}
	}
	return errIdle
}
