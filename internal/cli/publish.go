package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/ferrymq/ferry/messaging"
)

type publishFlags struct {
	messageFlags
	existing, mandatory bool
}

func (a *app) publishCommand() *cobra.Command {
	var f publishFlags
	cmd := &cobra.Command{
		Use:     "publish (--queue NAME | --topic TOPIC | --exchange NAME) [BODY]",
		Aliases: []string{"pub"}, SuggestFor: []string{"send", "produce"},
		Short: "Send a message, or each line of standard input",
		Long: `Send a message and wait until the broker has it.

With no BODY or --file, each line of standard input that is not blank is a
message. The first failure stops it, and it says which lines were not published.

A queue that does not exist is created. A topic keeps nothing for those who
subscribe later, so a message that reaches nobody gets a warning.`,
		Example: `  ferry publish --queue jobs '{"resize": 42}'
  ferry publish --topic weather/oslo --header unit=C --ttl 1m -- -4.5
  ferry publish --queue jobs < jobs.ndjson
  ferry publish --queue images --file cat.png --content-type image/png
  ferry publish --exchange orders --routing-key order.created '{}'`,
		RunE: func(cmd *cobra.Command, args []string) error { return a.publish(cmd.Context(), f, args) },
	}
	f.register(cmd)
	cmd.Flags().BoolVar(&f.existing, "existing", false, "fail if the queue does not exist, rather than create it")
	cmd.Flags().BoolVar(&f.mandatory, "mandatory", false, "fail if a message reaches nobody")
	return cmd
}

func (a *app) publish(ctx context.Context, f publishFlags, args []string) error {
	template, err := f.template()
	if err != nil {
		return err
	}
	if f.existing && template.Queue == "" {
		return usagef("--existing is for --queue; --mandatory fails when a message reaches nobody")
	}
	single := len(args) > 0 || f.file != ""
	if single {
		if template.Body, err = a.readBody(ctx, args, f.file); err != nil {
			return err
		}
	}
	return a.withBroker(ctx, func(s session) error {
		p := &publishing{app: a, session: s, flags: f, template: template}
		if err := p.open(ctx); err != nil {
			return err
		}
		if !single {
			return p.publishLines(ctx)
		}
		stop := a.busy("waiting for the broker to confirm")
		err := p.send(ctx, []line{{body: template.Body}})[0]
		stop()
		return p.conclude(err, nil)
	})
}

// A publishing is one run of the publish command.
type publishing struct {
	*app
	session   session
	flags     publishFlags
	template  messaging.Message
	publisher messaging.Publisher

	published atomic.Int64 // confirmed, the unrouted included
	unrouted  int
}

func (p *publishing) open(ctx context.Context) (err error) {
	ctx, cancel := p.bounded(ctx)
	defer cancel()
	config := messaging.PublisherConfig{Name: p.flags.name, Mandatory: true}
	p.publisher, err = p.session.Publisher(ctx, config)
	if errors.Is(err, messaging.ErrUnsupported) && !p.flags.mandatory { // it was only for the warning
		config.Mandatory = false
		p.publisher, err = p.session.Publisher(ctx, config)
	}
	return err
}

// send publishes a batch, interrupted or not, and returns each line's outcome.
func (p *publishing) send(ctx context.Context, batch []line) []error {
	ctx, cancel := p.uninterrupted(ctx)
	defer cancel()
	messages := make([]messaging.Message, len(batch))
	for i, l := range batch {
		messages[i] = p.template
		messages[i].Body = l.body
	}
	err := p.publisher.Publish(ctx, messages...)
	if isNoRoute(err) && p.template.Queue != "" && p.published.Load() == 0 && !p.flags.existing {
		if err = p.createQueue(ctx); err == nil {
			err = p.publisher.Publish(ctx, messages...)
		}
	}
	errs := slices.Repeat([]error{err}, len(batch))
	if batchErr, ok := errors.AsType[*messaging.BatchError](err); ok {
		errs = batchErr.Errs
	}
	for i, err := range errs {
		if isNoRoute(err) && !errors.Is(err, messaging.ErrNotFound) && p.template.Queue == "" && !p.flags.mandatory {
			if p.unrouted++; p.unrouted == 1 {
				p.warnf("nobody subscribes to %s, and it keeps nothing for later; subscribe first, or use --queue", destination(p.template))
			}
			err = nil
		}
		if errs[i] = rewordNoRoute(err, p.template); err == nil {
			p.published.Add(1)
		}
	}
	return errs
}

func (p *publishing) createQueue(ctx context.Context) error {
	queue := p.template.Queue
	if err := p.session.Admin().Declare(ctx, messaging.Topology{Queues: []messaging.Queue{{Name: queue}}}); err != nil {
		return fmt.Errorf("queue %q does not exist, and cannot be created: %w", queue, err)
	}
	p.notef("created queue %q, which keeps messages until they are consumed", queue)
	return nil
}

// A shortfall lists the lines that a failure left out.
type shortfall struct {
	refused, unconfirmed []int
	resumeAt             int // no line from this one on was sent
}

func (p *publishing) publishLines(ctx context.Context) error {
	stop := func() {}
	if p.StdinTerminal {
		p.notef("each line that you type is a message; Ctrl-D ends")
	} else {
		stop = p.progress(func() string { return "published " + plural(p.published.Load(), "message") })
	}
	lines := readLines(ctx, p.Stdin)
	left, err := p.sendLines(ctx, lines)
	lines.stop()
	stop()
	switch {
	case err != nil:
	case lines.err == nil || p.StdinTerminal && errors.Is(lines.err, context.Canceled):
		if lines.empty > 0 {
			p.notef("skipped %s", plural(lines.empty, "blank line"))
		}
		if lines.count == 0 {
			p.warnf("standard input is empty, so nothing was published")
		}
	default:
		left = &shortfall{resumeAt: lines.count + 1}
		err = fmt.Errorf("line %d: %w", left.resumeAt, lines.err)
	}
	return p.conclude(err, left)
}

// sendLines publishes until the lines end or one fails.
func (p *publishing) sendLines(ctx context.Context, lines *lineReader) (*shortfall, error) {
	// The first goes alone: if it has to create the queue, none can overtake it.
	for batch := lines.next(1); len(batch) > 0; batch = lines.next(maxBatchLines) {
		left := shortfall{resumeAt: batch[len(batch)-1].number + 1}
		var first error
		for i, err := range p.send(ctx, batch) {
			switch {
			case err == nil:
				continue
			case errors.Is(err, messaging.ErrUnconfirmed):
				left.unconfirmed = append(left.unconfirmed, batch[i].number)
			default:
				left.refused = append(left.refused, batch[i].number)
			}
			if first == nil {
				first = fmt.Errorf("line %d: %w", batch[i].number, err)
			}
		}
		if len(left.unconfirmed) > 0 {
			first = withCode(ExitUnconfirmed, first)
		}
		if first != nil {
			return &left, first
		}
	}
	return nil, nil
}

// conclude reports what was published, and adds to err what was not.
func (p *publishing) conclude(err error, left *shortfall) error {
	summary := fmt.Sprintf("published %s to %s on %s", plural(p.published.Load(), "message"), destination(p.template), p.session.address)
	if p.unrouted > 0 {
		summary += fmt.Sprintf("; %d reached nobody", p.unrouted)
	}
	report := object{{"published", p.published.Load()}, {"unrouted", p.unrouted}}
	switch {
	case left != nil:
		for n := len(left.refused); n > 0 && left.refused[n-1] == left.resumeAt-1; n-- {
			left.refused, left.resumeAt = left.refused[:n-1], left.resumeAt-1
		}
		report = append(report, field{"refused_lines", append([]int{}, left.refused...)},
			field{"unconfirmed_lines", append([]int{}, left.unconfirmed...)}, field{"resume_at_line", left.resumeAt})
		err = explain(explain(err, summary), left.describe()...)
	case errors.Is(err, messaging.ErrUnconfirmed):
		err = explain(err, "the message may or may not have been published")
	case err == nil && p.StderrTerminal && !p.json:
		p.notef("%s", summary)
	}
	if p.json {
		return cmp.Or(err, p.write(report.jsonLine()))
	}
	return err
}

func (s *shortfall) describe() (lines []string) {
	if len(s.unconfirmed) > 0 {
		lines = append(lines, "may or may not have been published: "+lineRanges(s.unconfirmed))
	}
	rest := fmt.Sprintf("everything from line %d on", s.resumeAt)
	if len(s.refused) > 0 {
		rest = lineRanges(s.refused) + ", and " + rest
	}
	return append(lines, "not published: "+rest)
}

// lineRanges spells ascending numbers as in "lines 2, 5-9".
func lineRanges(numbers []int) string {
	if len(numbers) == 1 {
		return "line " + strconv.Itoa(numbers[0])
	}
	var ranges []string
	for len(numbers) > 0 {
		n, text := 1, strconv.Itoa(numbers[0])
		for n < len(numbers) && numbers[n] == numbers[0]+n {
			n++
		}
		if n > 1 {
			text += "-" + strconv.Itoa(numbers[n-1])
		}
		ranges, numbers = append(ranges, text), numbers[n:]
	}
	return "lines " + strings.Join(ranges, ", ")
}
